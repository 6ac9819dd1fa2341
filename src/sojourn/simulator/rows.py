"""The parts that the CSV and SWF readers share: parsing numbers, and checking and collecting jobs."""

from math import isfinite

from msgspec.structs import replace

from sojourn.simulator.workload import MAX_JOB_TASKS, MAX_JOBS, MAX_SECONDS, MAX_TASKS, UNLIMITED_BYTES, Job, Trace

MISSING = -1.0
_MIN_SECONDS = 1e-6


class BadLine(Exception):
    """Reports an invalid line. Its text continues a sentence that begins with the file's name and the line number."""


def parse_number(text: str, what: str) -> float:
    """Parse a finite number that is either MISSING or not negative."""
    try:
        value = float(text)
    except ValueError:
        raise BadLine(f"{what} is {text[:40]!r}, which is not a number") from None
    if not isfinite(value) or (value < 0 and value != MISSING):
        raise BadLine(f"{what} is {text[:40]}; it must be 0 or more, or -1 if it is not known")
    return value


class TraceBuilder:
    """Checks and collects the jobs that a reader finds, and builds a trace from them."""

    def __init__(self, first: int | None) -> None:
        self.hosts: int | None = None
        self._first = first
        self._jobs: list[Job] = []
        self._homes: dict[str, int] = {}
        self._tasks = self._skipped = 0

    @property
    def is_full(self) -> bool:
        return len(self._jobs) == self._first

    @property
    def home_count(self) -> int:
        return len(self._homes)

    def add(self, submit_seconds: float, cpu_seconds: float, home: str | None, tasks: float, size_bytes: float) -> None:
        """Add a job, or count it as skipped if it lacks a value. Jobs without a home are spread over the hosts."""
        if submit_seconds == MISSING or cpu_seconds < _MIN_SECONDS or tasks <= 0:
            self._skipped += 1
            return
        if tasks != int(tasks) or tasks > MAX_JOB_TASKS:
            raise BadLine(f"the job has {tasks:g} tasks; it must be a whole number, and at most {MAX_JOB_TASKS:,}")
        offset_seconds = abs(submit_seconds - self._jobs[0].submit_seconds) if self._jobs else 0.0
        if max(cpu_seconds, offset_seconds) > MAX_SECONDS:
            problem = f"the job lasts more than {MAX_SECONDS:,.0f} s, or is that far from the first job"
            raise BadLine(f"{problem}. Times must be in seconds")
        if size_bytes > UNLIMITED_BYTES:
            raise BadLine("the job's memory is more than any host has")
        self._tasks += int(tasks)
        if len(self._jobs) == MAX_JOBS or self._tasks > MAX_TASKS:
            limits = f"{MAX_JOBS:,} jobs and {MAX_TASKS:,} tasks"
            raise BadLine(f"a trace may have {limits}. Simulate a part of it, with --first {len(self._jobs)} or less")
        home_index = len(self._jobs) if home is None else self._homes.setdefault(home, len(self._homes))
        memory_bytes = int(size_bytes) if size_bytes > 0 else None
        self._jobs.append(Job(submit_seconds, cpu_seconds, home_index, int(tasks), memory_bytes))

    def trace(self) -> Trace:
        jobs = sorted(self._jobs, key=lambda job: job.submit_seconds)
        shifted = (replace(job, submit_seconds=job.submit_seconds - jobs[0].submit_seconds) for job in jobs)
        return Trace(tuple(shifted), self.hosts, self._skipped)
