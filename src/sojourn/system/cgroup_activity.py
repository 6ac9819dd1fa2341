"""Finds the children of a cgroup that have run, for far less than it costs to measure each of them."""

import os
from collections.abc import Set

from sojourn.system.cgroups import Cgroup


class CgroupActivity:
    """Compares each child's CPU counter with its last value. It keeps one descriptor open for each child."""

    def __init__(self, parent: Cgroup) -> None:
        self._parent = parent
        self._fds: dict[str, int] = {}
        self._counters: dict[str, bytes] = {}
        self._total, self._swapped_bytes = "", 0

    def changed(self, names: Set[str]) -> set[str]:
        """Return those of the named children that are new, or may have run or been swapped since the last call."""
        for name in self._fds.keys() - names:
            os.close(self._fds.pop(name))
            self._counters.pop(name, None)
        if not names:
            return set()
        # The parent counts its children's time too. It is read first, so that a later change shows in the next call.
        earlier_total, self._total = self._total, self._parent.read("cpu.stat").partition("\n")[0]
        suspects = names - self._counters.keys() if self._total == earlier_total else names
        changed = {name for name in suspects if self._has_run(name)}
        earlier_bytes, self._swapped_bytes = self._swapped_bytes, self._parent.memory_parts()[2]
        return changed if self._swapped_bytes == earlier_bytes else set(names)

    def _has_run(self, name: str) -> bool:
        earlier = self._counters.pop(name, None)
        try:
            if name not in self._fds:
                self._fds[name] = os.open(f"{self._parent.folder()}/{name}/cpu.stat", os.O_RDONLY)
            self._counters[name] = counter = os.pread(self._fds[name], 64, 0).partition(b"\n")[0]
        except OSError:  # The cgroup has gone, or this process has no descriptor left.
            return True
        return counter != earlier
