"""The time that starts and moves take. The defaults were measured with `python -m benchmarks costs`."""

from sojourn.model.record import Record
from sojourn.policy import MoveTiming
from sojourn.text import GIB, MIB

BASE_BYTES = 16 * MIB


class LinearCost(Record, frozen=True):
    """Gives a duration that grows linearly with a task's memory."""

    seconds: float  # for a task of up to BASE_BYTES
    per_mib_seconds: float = 0.0  # for each MiB above BASE_BYTES

    def seconds_for(self, size_bytes: int) -> float:
        return self.seconds + self.per_mib_seconds * max(0, size_bytes - BASE_BYTES) / MIB


class Costs(Record, frozen=True):
    """Lists what each step of a start or a move costs. All costs but the freeze and the pause are CPU time."""

    submit_seconds: float = 0.13  # for each job, on its home: the command, its migrator and the balancer
    start_seconds: float = 0.15  # for each task, on its host
    source: LinearCost = LinearCost(0.26, 0.0019)
    destination: LinearCost = LinearCost(0.3, 0.0022)
    freeze: LinearCost = LinearCost(0.1, 0.0002)
    pause_seconds: float = 0.18  # what a batch job loses by each pause, and again when it goes on

    def move_seconds(self, size_bytes: int) -> float:
        """Return the time from the order to move until the task runs again, if both hosts are idle."""
        cpu_seconds = max(self.source.seconds_for(size_bytes), self.destination.seconds_for(size_bytes))
        return cpu_seconds + self.freeze.seconds_for(size_bytes)

    def timing(self) -> MoveTiming:
        """Return what a balancer would have learned from moves between idle hosts."""
        least_seconds = self.move_seconds(0)
        return MoveTiming(least_seconds, GIB / max(self.move_seconds(GIB) - least_seconds, 1e-6))


FREE = Costs(0.0, 0.0, LinearCost(0.0), LinearCost(0.0), LinearCost(0.0), 0.0)
