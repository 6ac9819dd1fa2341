"""What is simulated: jobs, the hosts that they run on, and the limits of both."""

from sojourn.model.record import Record
from sojourn.text import TIB

MAX_JOBS, MAX_TASKS, MAX_HOSTS = 500_000, 2_000_000, 5_000
MAX_JOB_TASKS = 10_000
MAX_SECONDS = 1e9  # of one job, and from the first job to the last
AMPLE_BYTES = 1024 * TIB


class Job(Record, frozen=True):
    """Tasks that start together, and then each compute for the same time without waiting for another."""

    submit_seconds: float
    cpu_seconds: float  # of each task, on a core of the fastest host
    home: int = 0  # the number of the host that it is typed on, which wraps around
    tasks: int = 1
    memory_bytes: int | None = None  # of each task


class Trace(Record, frozen=True):
    jobs: tuple[Job, ...]  # in the order of their submission, the first at 0
    hosts: int | None = None  # that it was recorded on, if it says
    skipped: int = 0  # jobs that never ran, or whose length is missing


class Machine(Record, frozen=True):
    cores: int = 1
    speed: float = 1.0
    memory_bytes: int = AMPLE_BYTES  # for tasks
