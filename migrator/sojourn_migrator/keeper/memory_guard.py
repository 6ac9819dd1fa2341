"""Keeps a guest from taking the memory that its host's owner needs. This works while every daemon is down.

As memory runs out, the guest is slowed down, then frozen, and at last killed. The migrator and the balancer meanwhile
try to move or checkpoint it.
"""

import logging
import math
import time
from contextlib import suppress

from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.signals import MEMORY_HOLD
from sojourn.system.cgroups import Cgroup, stat_value
from sojourn.text import MIB, format_size
from sojourn_migrator.keeper import oom_scores
from sojourn_migrator.keeper.freezer import Holds
from sojourn_migrator.linux.host_memory import HostMemory, MemoryMeter
from sojourn_migrator.messages.keeper import FIRST_TASK_PID, LOCK_HOLD
from sojourn_migrator.messages.keeper_config import KeeperConfig

log = logging.getLogger(__name__)
_GROWING_SECONDS, _SHORT_SECONDS, _LONGEST_SECONDS = 0.01, 0.1, 2.0
_RAISE_SECONDS_PER_PROCESS = 0.005  # This keeps the reading of scores under 1% of a core.
_LEAST_CACHE_BYTES = 16 * MIB  # Without any page cache, a task would read its own code from disk again and again.
_RECLAIM_BYTES = 256 * MIB  # The keeper waits while the kernel reclaims, so a limit falls by at most this at a time.
_STAGGER_SECONDS = 3.0  # A small guest outlives the largest by up to this long, in case that frees enough.


def unreclaimable_bytes(current_bytes: int, stat: str) -> int:
    """Return the part of `memory.current` that is no cache. It includes page tables, and other memory of the kernel."""
    caches = sum(stat_value(stat, name) for name in ("active_file", "inactive_file", "slab_reclaimable"))
    return max(0, current_bytes - caches)


class MemoryGuard:
    """Applies the host's shortage of memory to one task. The task is a guest until the migrator says otherwise."""

    def __init__(self, config: KeeperConfig, holds: Holds) -> None:
        self._cgroup, self._holds, self._uid = Cgroup(config.cgroup), holds, config.spec.user.uid
        self.meter = MemoryMeter(self._cgroup.parent, Cgroup(config.keeper_cgroup).parent)
        self._may_swap = not config.spec.memory_limit_bytes
        self._scores = oom_scores.OomScores()
        self.is_guest = True
        self._shepherd_pid = 0  # This stays 0 for a plain process, which is not Sojourn's to restrain.
        self._resident_bytes = self._high_bytes = 0
        self._raised_at = -math.inf
        self._critical_since: float | None = None
        self.kill_reason: Reason | None = None

    def begin(self, shepherd_pid: int) -> None:
        """Set the scores of a pod whose task has just been started or restored."""
        self._shepherd_pid = shepherd_pid
        oom_scores.protect_keeper()
        oom_scores.set_score(shepherd_pid, 0)  # The shepherd's death would end all processes, and free nothing itself.
        self.apply_scores()

    def apply_scores(self) -> None:
        if self.is_guest:
            self._scores.raise_defaults(self._pids())
        else:
            self._scores.put_back(self._pids(), 0)

    def prepare_dump(self) -> None:
        """Give the stopped task its own scores, for CRIU to save, and let CRIU's code in it allocate memory."""
        if self._shepherd_pid:
            self._scores.put_back(self._pids(), 0)
            self._lift_limits()

    def check(self, *, is_dumped: bool, is_leaving: bool, is_handed_over: bool, is_cancelled: bool) -> float:
        """Measure the host and act on the task. Return the seconds until the next check is due."""
        if not self.is_guest:
            if not is_dumped:
                self._lift_limits()
                self._set_hold(False)
            self._critical_since = None
            return _LONGEST_SECONDS
        memory, earlier_bytes = self.meter.measure(), self._resident_bytes
        self._resident_bytes = self._cgroup.resident_bytes()
        if not is_dumped:
            self._override_scores(memory)
            # A frozen task goes on only once it has room to grow, and a cancelled one needs its vacate time.
            is_held = MEMORY_HOLD in self._holds.names
            self._set_hold(not is_cancelled and (memory.growth_bytes < 0 if is_held else memory.is_exhausted))
            self._limit(memory)
        if not is_handed_over:
            self._kill_when_due(memory, is_leaving=is_leaving)
        least = _GROWING_SECONDS if self._resident_bytes > earlier_bytes + MIB else _SHORT_SECONDS
        return min(max(least, memory.fill_seconds), _LONGEST_SECONDS)

    def _pids(self) -> list[int]:
        """Return the task's processes, without the shepherd and CRIU."""
        pids = self._cgroup.processes() if self._shepherd_pid else ()
        return [pid for pid in pids if pid >= FIRST_TASK_PID and pid != self._shepherd_pid]

    def _override_scores(self, memory: HostMemory) -> None:
        """Override the scores that the task has set for itself, but only for as long as memory is low."""
        pids = self._pids()
        if not memory.is_low:
            self._scores.put_back(pids, oom_scores.GUEST_SCORE)
        elif time.monotonic() - self._raised_at > _RAISE_SECONDS_PER_PROCESS * len(pids):
            self._scores.raise_all(pids)
            self._raised_at = time.monotonic()

    def _set_hold(self, wanted: bool) -> None:
        # While its locks are being taken again, a task is thawed for moments in which it must not be frozen.
        if LOCK_HOLD not in self._holds.names and wanted != (MEMORY_HOLD in self._holds.names):
            self._holds.place(MEMORY_HOLD) if wanted else self._holds.lift(MEMORY_HOLD)

    def _limit(self, memory: HostMemory) -> None:
        """Let the task grow only into the host's spare memory and swap. Only cgroup v2 has these files."""
        if current := self._cgroup.read("memory.current"):
            needed_bytes = unreclaimable_bytes(int(current), self._cgroup.read("memory.stat"))
            wanted = needed_bytes + max(memory.growth_bytes, _LEAST_CACHE_BYTES)
            if memory.growth_bytes < _LEAST_CACHE_BYTES:  # Otherwise the task could take that much anew at each check.
                wanted = min(wanted, self._high_bytes or wanted)
            self._high_bytes = wanted
            swap_bytes = int(self._cgroup.read("memory.swap.current") or 0) + memory.guest_swap_bytes
            self._write_limits(max(wanted, int(current) - _RECLAIM_BYTES), swap_bytes)

    def _lift_limits(self) -> None:
        self._high_bytes = 0
        self._write_limits("max", "max")

    def _write_limits(self, high: int | str, swap: int | str) -> None:
        with suppress(OSError):  # The kernel may not account for swap.
            self._cgroup.write("memory.high", high)
            if self._may_swap:
                self._cgroup.write("memory.swap.max", swap)

    def _kill_when_due(self, memory: HostMemory, *, is_leaving: bool) -> None:
        size_bytes = self._cgroup.memory_bytes()
        if memory.is_exhausted:  # No task is killed for the sake of its own user's programs.
            memory = self.meter.measure(without_uid=self._uid)
        if (seconds := memory.seconds_to_kill(size_bytes, is_leaving=is_leaving)) is None or self.kill_reason:
            self._critical_since = None
            return
        self._critical_since = self._critical_since or time.monotonic()
        largest_bytes = max(1, size_bytes, *(pod.memory_bytes() for pod in self._cgroup.parent.children()))
        if time.monotonic() - self._critical_since >= seconds + _STAGGER_SECONDS * (1 - size_bytes / largest_bytes):
            problem = f"It was killed to free its {format_size(size_bytes)} for the programs of its host's owner"
            message = f"{problem}, because it could not move or be checkpointed in time. Run it on a larger host."
            self.kill_reason = Reason(ReasonCode.OUT_OF_MEMORY, message)
            log.warning("%s", message)
            self._cgroup.kill()
