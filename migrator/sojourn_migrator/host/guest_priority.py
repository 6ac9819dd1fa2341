"""Lowers guest tasks to idle CPU and I/O priority, and raises them again.

CPU priority is set through cgroups, because a scheduling class set on the threads would travel with them in a move.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from sojourn.system import cgroups, procfs
from sojourn.system.cgroups import Cgroup
from sojourn_migrator.linux import io_priority

# Priorities, as shares of the default CPU weight.
FULL, LOW, IDLE = 1.0, 0.1, 0.0


def set_weight(group: Cgroup, share: float) -> None:
    """Set a cgroup's CPU weight relative to its siblings, as a share of the default weight.

    IDLE uses `cpu.idle`, which came with Linux 5.15. An older kernel gets the lowest weight instead.
    """
    if share != FULL:
        group.create(("cpu",))
    with suppress(OSError):
        if has_idle := bool(group.read("cpu.idle", "cpu")):
            group.write("cpu.idle", int(share == IDLE), "cpu")
        if not (has_idle and share == IDLE):
            file, default = ("cpu.shares", 1024) if "cpu" in cgroups.mounts() else ("cpu.weight", 100)
            group.write(file, max(2, round(default * share)), "cpu")


def lower(pod: Cgroup, share: float, *, again: bool) -> None:
    """Lower a pod's CPU and I/O priority. Repeat this, with `again`, to catch processes that have forked meanwhile."""
    set_weight(pod, share)
    # Under cgroup v1, cpu is a separate hierarchy, into which the pod's processes must be moved.
    if "cpu" in cgroups.mounts():
        _move_into(set(pod.processes()) - set(_cpu_cgroup_pids(pod)), pod)
    _change_io_priority(pod, lambda old: old if again and io_priority.is_idle(old) else io_priority.lowered(old))


def is_lowered(pod: Cgroup) -> bool:
    weight = pod.read("cpu.shares" if "cpu" in cgroups.mounts() else "cpu.weight", "cpu").strip()
    return pod.read("cpu.idle", "cpu").strip() == "1" or weight not in ("", "100", "1024")


def restore(pod: Cgroup) -> None:
    set_weight(pod, FULL)
    _change_io_priority(pod, io_priority.restored)


def restore_parent(pods: Cgroup) -> None:
    """Undo the lowering of the cgroup that contains all pods.

    The cpu controller is also taken off the pods, so that tasks share the processor by thread again, as the policy
    expects. Under cgroup v2 it stays on in the cgroups above if anything else uses it there.
    """
    set_weight(pods, FULL)
    if "cpu" not in cgroups.mounts():
        with suppress(FileNotFoundError):  # No task has run yet.
            pods.write("cgroup.subtree_control", "-cpu")
        for group in pods.parent.with_ancestors():
            group.release("cpu")
    elif os.path.isdir(pods.folder("cpu")):
        for folder, _, _ in os.walk(pods.folder("cpu"), topdown=False):
            _move_into(map(int, procfs.read(f"{folder}/cgroup.procs").split()), pods.parent)
            with suppress(OSError):
                os.rmdir(folder)


def _cpu_cgroup_pids(group: Cgroup) -> list[int]:
    return [int(pid) for pid in group.read("cgroup.procs", "cpu").split()]


def _move_into(pids: Iterable[int], group: Cgroup) -> None:
    """Move processes into a cgroup of the v1 cpu hierarchy."""
    for pid in filter(None, pids):
        with suppress(OSError):  # The process has ended, or is a real-time process.
            Path(group.folder("cpu"), "cgroup.procs").write_text(str(pid))


def _change_io_priority(pod: Cgroup, change: Callable[[int], int]) -> None:
    for thread in filter(None, map(int, pod.read("cgroup.threads").split())):
        with suppress(OSError):  # The thread has ended, or is no longer allowed its real-time class.
            if (wanted := change(current := io_priority.get(thread))) != current:
                io_priority.set_for(thread, wanted)
