"""What `migrate --json` prints: one move record, whatever the outcome, even if no move began."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from sojourn.cli.console import print_json
from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.model.moves import MoveInfo, MoveOutcome
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.text import printable

_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_INTERRUPTED = Reason(ReasonCode.INTERRUPTED, "The command was interrupted, but any move goes on. See `sojourn moves`.")


class MoveJson:
    """Collects what is known about the move so far. It prints one record at most, and only if JSON is `wanted`."""

    def __init__(self, *, wanted: bool, destination: str | None = None) -> None:
        self._wanted, self._destination = wanted, destination
        self.task: str | None = None
        self.pid: int | None = None
        self.source: str | None = None
        self.move: MoveInfo | None = None

    def print(self, record: object) -> None:
        if self._wanted:
            self._wanted = False
            print_json(record)

    def print_failure(self, error: SojournError) -> None:
        may_have_begun = error.kind in (ErrorKind.UNANSWERED, ErrorKind.UNKNOWN) and (self.task or self.pid is not None)
        outcome = MoveOutcome.UNKNOWN if may_have_begun else MoveOutcome.REFUSED
        self._print_reason(outcome, Reason(ReasonCode(error.kind), printable(str(error))))

    @contextmanager
    def printing_on_failure(self) -> Iterator[None]:
        """Print a record even if the block fails, or if a signal interrupts the command."""
        for number in _INTERRUPTS if self._wanted else ():
            # A signal that is ignored, as under nohup, stays ignored.
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._interrupted)
        try:
            yield
        except SojournError as error:
            self.print_failure(error)
            raise
        except OSError as error:
            self.print_failure(SojournError(f"{explain(error)}."))
            raise

    def _interrupted(self, number: int, _: object) -> None:
        if not self._wanted:  # The record is already being printed, and the command ends after that.
            return
        try:
            self._print_reason(MoveOutcome.UNKNOWN, _INTERRUPTED)
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _print_reason(self, outcome: MoveOutcome, reason: Reason) -> None:
        """Print the move with one more reason. If no move began, print a record whose unknown fields are null."""
        if self.move:
            self.print(replace(self.move, reasons=(*self.move.reasons, reason)))
            return
        known = {"task": self.task, "pid": self.pid, "source": self.source, "destination": self._destination}
        ending = {"outcome": outcome, "reasons": [reason], "phases": [], "bytes_sent": 0}
        self.print(dict.fromkeys(MoveInfo.__struct_fields__) | known | ending)
