"""Carries the NUMA policies that a process has given to areas of its memory with `mbind`."""

import re

from sojourn.model.record import Record
from sojourn.system.procfs import read
from sojourn_migrator.supplements.attributes.setting_table import NODE_BITS
from sojourn_migrator.supplements.base import StoppedTask, Supplement

_MPOL_F_ADDR = 2
_NOT_DEFAULT = re.compile(r"^(\w+) (?!default)", re.MULTILINE)
_SMALL_KIB = 32 << 10


class NumaPolicy(Record, frozen=True):
    """Records the NUMA policy of one memory area."""

    pid: int
    start: int
    size_bytes: int
    mode: int
    nodes: bytes


class NumaPolicies(Supplement[list[NumaPolicy]]):
    """Saves the memory areas that have a NUMA policy of their own, and calls `mbind` for them in the copy."""

    name = "numa-policies"

    async def save(self, task: StoppedTask) -> list[NumaPolicy] | None:
        saved = []
        # Reading numa_maps walks the page tables, so a large process is read only on a host with several nodes.
        has_several_nodes = read("/sys/devices/system/node/has_memory").strip() not in ("", "0")
        for thread, pid in task.injectable_threads.items():
            if thread == pid and (has_several_nodes or int(task.statuses[pid]["VmRSS"].split()[0]) <= _SMALL_KIB):
                saved += await _policies(task, pid)
        return saved or None

    def is_needed(self, saved: list[NumaPolicy]) -> bool:
        # The memory then gets the default policy, as it does on a destination that lacks those nodes.
        return False

    async def restore(self, task: StoppedTask, saved: list[NumaPolicy]) -> None:
        await task.tracer.calls(
            task.syscall(area.pid, "mbind", area.start, area.size_bytes, area.mode, area.nodes, NODE_BITS + 1, 0)
            for area in saved
        )


async def _policies(task: StoppedTask, pid: int) -> list[NumaPolicy]:
    if not (starts := [int(start, 16) for start in _NOT_DEFAULT.findall(read(f"/proc/{pid}/numa_maps"))]):
        return []
    edges = re.findall(r"^(\w+)-(\w+)", read(f"/proc/{pid}/maps"), re.MULTILINE)
    sizes = {int(start, 16): int(end, 16) - int(start, 16) for start, end in edges}
    # numa_maps shows the thread's policy for an area that has none of its own, and get_mempolicy does not.
    answers = {start: (bytearray(4), bytearray(NODE_BITS // 8)) for start in starts}
    calls = (task.syscall(pid, "get_mempolicy", *answers[start], NODE_BITS, start, _MPOL_F_ADDR) for start in answers)
    await task.tracer.calls(calls)
    return [
        NumaPolicy(pid, start, sizes[start], int.from_bytes(mode, "little"), bytes(nodes))
        for start, (mode, nodes) in answers.items()
        if any(mode)
    ]
