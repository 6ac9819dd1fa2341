"""The input of a simulation: jobs, the hosts that they run on, and the limits of both."""

from sojourn.model.record import Record
from sojourn.text import TIB

MAX_JOBS, MAX_TASKS, MAX_HOSTS = 500_000, 2_000_000, 5_000
MAX_JOB_TASKS = 10_000
MAX_SECONDS = 1e9  # the limit on a job's length, and on the time between it and the first job
UNLIMITED_BYTES = 1024 * TIB


class Job(Record, frozen=True):
    """Describes tasks that start together, and each compute for the same time without waiting for the others."""

    submit_seconds: float
    cpu_seconds: float  # for each task, on a core of the fastest host
    home: int = 0  # the index of the host where the job is submitted, modulo the number of hosts
    tasks: int = 1
    memory_bytes: int | None = None  # for each task


class Trace(Record, frozen=True):
    """Holds the jobs that were read from a trace file."""

    jobs: tuple[Job, ...]  # in order of submission, with the first at time 0
    hosts: int | None = None  # how many hosts the trace was recorded on, if it says so
    skipped: int = 0  # jobs that never ran, or whose length is missing


class Machine(Record, frozen=True):
    """Describes the hardware of a simulated host."""

    cores: int = 1
    speed: float = 1.0
    memory_bytes: int = UNLIMITED_BYTES  # the memory that is available to tasks
