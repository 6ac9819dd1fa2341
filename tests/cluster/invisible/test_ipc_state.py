"""POSIX message queues and SysV IPC."""

import pytest

from tests.cluster.invisible.harness import CASES, WAYS, Task, assert_refused, assert_unnoticed, moves, programs
from tests.cluster.test_plain_processes import Plain

REFUSED = {"notification": ("message-queue", "mq_notify"), "cut_segment": ("sysv-ipc", "unmapped a part")}
SEMAPHORE = "import struct; s = libc.semget(0, 1, 0o600); libc.semop(s, struct.pack('Hhh', 0, 1, 0x1000), 1)\n"
OF_THE_HOST = {
    "an open queue": ("message-queue", "libc.mq_open(b'/host', os.O_CREAT, 0o600, None); libc.mq_unlink(b'/host')"),
    "a semaphore": ("sysv-ipc", SEMAPHORE),
    # Only the freeze can tell that it still holds this one.
    "a semaphore that another has used since": (
        "sysv-ipc",
        f"{SEMAPHORE}os.fork() or os._exit(libc.semop(s, struct.pack('Hhh', 0, 1, 0), 1)); os.wait()",
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_it_is_carried(lab, way):
    assert_unnoticed(lab, programs("ipc"), way)


def test_what_only_root_can_set_is_carried(lab):
    task = Task(lab, programs("ipc_of_root"), user="root")
    moves(task)
    task.finish()


@pytest.mark.parametrize("case", REFUSED)
def test_it_is_refused(lab, case):
    assert_refused(lab, CASES / "ipc_refused" / f"{case}.c", *REFUSED[case])


@pytest.mark.parametrize("case", OF_THE_HOST)
def test_a_plain_process_that_uses_its_hosts_objects_stays(lab, case):
    code, statements = OF_THE_HOST[case]
    plain = Plain(lab, f"libc = ctypes.CDLL(None)\n{statements}\npause(); print('end')")
    move = lab.ask("h1", "migrate", plain.pid, "h2", user="user1", expect=3)
    assert [reason["code"] for reason in move["reasons"]] == [code]
    assert plain.finish() == ("end\n", 0)
