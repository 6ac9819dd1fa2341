"""What waits in sockets, their options, and the sockets that cannot move."""

import socket

import pytest

from tests.cluster.invisible.harness import CASES, WAYS, Task, assert_refused, assert_unnoticed, programs
from tests.cluster.test_plain_processes import Plain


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
        ("kernel-object", "whose other end has connected elsewhere"),
        ("host-socket", "bound as /tmp/unfinished and is now at /tmp/service"),
    ):
        assert any(reason["code"] == code and words in reason["message"] for reason in reasons), reasons
    task.finish()


def test_a_socket_of_another_family_is_refused_before_the_freeze(lab):
    try:
        socket.socket(socket.AF_VSOCK).close()
    except OSError:
        pytest.skip("This kernel has no AF_VSOCK.")
    assert_refused(lab, CASES / "sockets_foreign" / "vsock.py", "kernel-object", "a socket of the family AF_VSOCK")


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


def test_a_plain_process_keeps_the_senders_and_makers_of_its_pairs(lab):
    program = """
        import struct
        near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        near.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1), far.send(b"a"), far.send(b"")
        gone, told = os.pipe()
        if not (child := os.fork()):
            os.read(gone, 1), pause()
            maker = near.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)
            unread = [near.recvmsg(9, 99, socket.MSG_DONTWAIT) for _ in range(2)]
            pids = {maker, *(struct.unpack_from("i", control[0][2])[0] for _, control, *_ in unread)}
            print([one[0] for one in unread], pids == {os.getppid()}, "end", flush=True), os._exit(0)
        near.close(), far.close(), os.write(told, b"."), os.waitpid(child, 0)
    """
    plain = Plain(lab, program)
    task = lab.ask("h1", "migrate", plain.pid, "h2", user="user1")["task"]
    assert plain.finish() == ("[b'a', b''] True end\n", 137)
    lab.sh("h1", "sojourn", "wait", task)
