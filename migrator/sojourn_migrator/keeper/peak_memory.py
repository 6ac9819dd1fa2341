"""Measures the most memory that a task has had, without the cache of the files that it reads and writes.

The kernel's own peak for a cgroup includes that cache, so it serves only as an upper bound. Samples give the sum of all
processes, and miss what happens between them. The kernel's peak for each process misses nothing, and gives no sum. The
result is the larger of those two.
"""

import resource

from sojourn.system.cgroups import Cgroup
from sojourn_migrator.keeper.rest import Rest
from sojourn_migrator.linux import process_info

_FIRST_SECONDS, _LONGEST_SECONDS, _BACKOFF = 0.02, 1.0, 1.3


class PeakMemory:
    """Keeps the peak of one task."""

    def __init__(self, cgroup: Cgroup) -> None:
        self._cgroup = cgroup
        self.bytes = 0
        self._mapped_bytes = (
            0  # The most of its files that the task has had mapped, which its processes' sizes include.
        )

    async def run(self, rest: Rest) -> None:
        """Take samples, more often while the task is young."""
        seconds = _FIRST_SECONDS
        while True:
            await rest.sleep(seconds)
            self.sample()
            seconds = min(seconds * _BACKOFF, _LONGEST_SECONDS)

    def sample(self) -> None:
        self.bytes = max(self.bytes, self._cgroup.memory_bytes())
        self._mapped_bytes = max(self._mapped_bytes, self._cgroup.file_cache_bytes()[1])

    def add_live_processes(self) -> None:
        """Count the peaks of the running processes, which a move would make the kernel forget."""
        sizes = (process_info.status_fields(pid).get("VmHWM", "0") for pid in self._cgroup.processes())
        self.add_process(1024 * max((int(size.split()[0]) for size in sizes), default=0))

    def add_process(self, peak_bytes: int) -> None:
        self.sample()
        # Before Linux 5.19, cgroup v2 has no peak.
        bound_bytes = self._cgroup.memory_peak_bytes() or peak_bytes
        # The shepherd was forked from the keeper, and its peak includes the keeper's size. Such a small figure says
        # nothing about the task, so the cgroup's peak without the present cache is the better one.
        if peak_bytes <= 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:
            bound_bytes -= self._cgroup.file_cache_bytes()[0]
        self.bytes = max(self.bytes, min(peak_bytes - self._mapped_bytes, bound_bytes))
