"""What waits in sockets, their options, and the sockets that cannot move."""

import pytest

from tests.cluster.invisible.harness import CASES, WAYS, Task, assert_unnoticed, programs


@pytest.mark.parametrize("way", WAYS)
def test_it_is_carried(lab, way):
    assert_unnoticed(lab, programs("sockets"), way)


def test_sockets_that_cannot_be_saved_are_refused_before_the_freeze(lab):
    task = Task(lab, programs("sockets_refused"))
    reasons = task.migrate("h2", "--check", expect=3)["reasons"]
    for code, words in (
        ("kernel-object", "SO_ZEROCOPY"),
        ("kernel-object", "signing keys"),
        ("kernel-object", "a group above 32"),
        ("host-socket", "bound as /tmp/unfinished and is now at /tmp/service"),
    ):
        assert any(reason["code"] == code and words in reason["message"] for reason in reasons), reasons
    task.finish()


BUSY = {
    "corked": "has begun a UDP datagram",
    "reset": "an error that it has not read",
    "stamped": "time stamps",
    "unaccepted": "has not accepted yet",
    "urgent": "out-of-band data",
}


@pytest.mark.parametrize("case", BUSY)
def test_what_the_task_must_first_read_or_finish_is_waited_for(lab, case):
    task = Task(lab, [CASES / "sockets_busy" / f"{case}.py"])
    (reason,) = task.migrate("h2", expect=3)["reasons"]
    assert reason["code"] == "connection-busy"
    assert BUSY[case] in reason["message"]
    task.finish()


def test_a_datagram_from_another_task_can_be_answered_after_a_move(lab):
    receiving = """if True:
        import os, select, socket, time
        s = socket.socket(type=socket.SOCK_DGRAM); s.bind(("", 7100)); print("bound", flush=True)
        select.select([s], [], []); print("waiting", flush=True)
        while not os.path.exists("datagram.go"): time.sleep(0.05)
        data, sender = s.recvfrom(1 << 16, socket.MSG_DONTWAIT); s.sendto(b"%d bytes" % len(data), sender)
    """
    receiver = lab.start("python3", "-c", receiving, user="user1")
    lab.await_output(receiver, "bound")
    sending = f"""if True:
        import socket
        s = socket.socket(type=socket.SOCK_DGRAM); s.connect(("{receiver}-0", 7100)); s.send(bytes(5000))
        print(s.recv(99).decode())
    """
    sender = lab.start("python3", "-c", sending, user="user1")
    lab.await_output(receiver, "waiting")
    lab.move(receiver, "h2", user="user1")
    (lab.shared / "datagram.go").touch()
    lab.sh("h1", "sojourn", "wait", receiver, sender)
    assert lab.logs_of(sender) == "5000 bytes\n"
