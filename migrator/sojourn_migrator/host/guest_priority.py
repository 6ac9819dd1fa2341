"""Lowers guests to idle CPU and I/O priority, and raises them again.

It is done through cgroups: a scheduling class of the threads' own would travel with them in a move.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from sojourn.system import cgroups, procfs
from sojourn.system.cgroups import Cgroup
from sojourn_migrator.linux import io_priority

# Shares of the ordinary weight.
FULL, LOW, IDLE = 1.0, 0.1, 0.0


def set_weight(group: Cgroup, share: float) -> None:
    """Against its siblings. `cpu.idle` came with Linux 5.15; without it, the least weight serves."""
    if share != FULL:
        group.create(("cpu",))
    with suppress(OSError):
        if has_idle := bool(group.read("cpu.idle", "cpu")):
            group.write("cpu.idle", int(share == IDLE), "cpu")
        if not (has_idle and share == IDLE):
            file, full = ("cpu.shares", 1024) if "cpu" in cgroups.mounts() else ("cpu.weight", 100)
            group.write(file, max(2, round(full * share)), "cpu")


def lower(pod: Cgroup, share: float, *, again: bool) -> None:
    """Can be repeated, and must be for a process that forked meanwhile."""
    set_weight(pod, share)
    if "cpu" in cgroups.mounts():  # there its processes are not in that hierarchy's cgroup until they are put
        _put(set(pod.processes()) - set(_members(pod)), pod)
    _change_io(pod, lambda value: value if again and io_priority.is_idle(value) else io_priority.lowered(value))


def is_lowered(pod: Cgroup) -> bool:
    weight = pod.read("cpu.shares" if "cpu" in cgroups.mounts() else "cpu.weight", "cpu").strip()
    return pod.read("cpu.idle", "cpu").strip() == "1" or weight not in ("", "100", "1024")


def restore(pod: Cgroup) -> None:
    set_weight(pod, FULL)
    _change_io(pod, io_priority.raised)


def dissolve(pods: Cgroup) -> None:
    """Under cgroup v1, so that tasks share the processor by thread again, as the policy expects.

    Under v2 only the weight is put back. The controller stays on, so pods go on sharing by pod.
    """
    set_weight(pods, FULL)
    if "cpu" in cgroups.mounts() and os.path.isdir(pods.folder("cpu")):
        for folder, _, _ in os.walk(pods.folder("cpu"), topdown=False):
            _put(map(int, procfs.read(f"{folder}/cgroup.procs").split()), pods.parent)
            with suppress(OSError):
                os.rmdir(folder)


def _members(group: Cgroup) -> list[int]:
    return [int(pid) for pid in group.read("cgroup.procs", "cpu").split()]


def _put(pids: Iterable[int], group: Cgroup) -> None:
    for pid in filter(None, pids):
        with suppress(OSError):  # it has ended, or is a real-time process
            Path(group.folder("cpu"), "cgroup.procs").write_text(str(pid))


def _change_io(pod: Cgroup, change: Callable[[int], int]) -> None:
    for thread in filter(None, map(int, pod.read("cgroup.threads").split())):
        with suppress(OSError):  # it has ended, or may no longer have a real-time class
            if (wanted := change(current := io_priority.of(thread))) != current:
                io_priority.give(thread, wanted)
