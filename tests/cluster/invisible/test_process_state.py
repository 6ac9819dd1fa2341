"""What threads are in the middle of: their waits, timers and robust mutexes."""

import pytest

from sojourn_migrator.linux import process_info
from tests.cluster.faults.host import Host
from tests.cluster.faults.pausing import paused_at
from tests.cluster.invisible.harness import CASES, WAYS, Task, assert_refused, assert_unnoticed, moves, programs

REFUSED = CASES / "process_refused"


@pytest.mark.parametrize("way", WAYS)
def test_it_is_carried(lab, way):
    assert_unnoticed(lab, programs("process"), way)


def test_an_endless_sleep_moves_while_another_task_has_one_too(lab):
    moving, staying = (Task(lab, programs("process_endless")) for _ in range(2))
    moves(moving)
    moving.finish()
    staying.finish()


def test_a_dump_spends_no_memory_on_a_reservation(lab):
    task, source = Task(lab, [CASES / "process" / "reservation.c"]), Host(lab, "h1", disk_mib=None)
    with paused_at(
        "dumped", {"source": source}, task.job, lambda: lab.begin("h1", "migrate", task.job, "h2")
    ) as migrate:
        peaks_kib = [int(process_info.status_fields(pid)["VmHWM"].split()[0]) for pid in source.processes(task.job)]
    assert migrate.wait(60) == 0
    assert max(peaks_kib) < 256 << 10  # CRIU's list of every page would take 60 GiB
    task.finish()


def test_a_sleep_on_a_cpu_time_clock_is_refused(lab):
    assert_refused(lab, REFUSED / "cpu_sleep.c", "kernel-state", "CPU-time clock")


def test_a_thread_whose_calls_raise_signals_is_refused_before_criu_makes_one_in_it(lab):
    task = Task(lab, [REFUSED / "dispatch.c"])
    (reason,) = task.migrate("h2", expect=3)["reasons"]
    assert "syscall user dispatch" in reason["message"]
    task.finish()
