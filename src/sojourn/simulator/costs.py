"""What starts and moves take. The defaults are what `python -m benchmarks costs` measured."""

from sojourn.model.record import Record
from sojourn.text import MIB

BASE_BYTES = 16 * MIB


class Price(Record, frozen=True):
    seconds: float  # for a task of up to BASE_BYTES
    per_mib_seconds: float = 0.0  # beyond that

    def of(self, size_bytes: int) -> float:
        return self.seconds + self.per_mib_seconds * max(0, size_bytes - BASE_BYTES) / MIB


class Costs(Record, frozen=True):
    """All but the freeze are CPU time."""

    submit_seconds: float = 0.11  # for each job, on its home: the command, its migrator and the balancer
    start_seconds: float = 0.19  # for each task, on its host
    source: Price = Price(0.23, 0.0017)
    destination: Price = Price(0.39, 0.002)
    freeze: Price = Price(0.11, 0.00015)

    def move_seconds(self, size_bytes: int) -> float:
        """From the order until the task runs again, between idle hosts."""
        return max(self.source.of(size_bytes), self.destination.of(size_bytes)) + self.freeze.of(size_bytes)


FREE = Costs(0.0, 0.0, Price(0.0), Price(0.0), Price(0.0))
