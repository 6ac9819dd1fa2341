"""The public exceptions, for failures of one packet, of a ledger and of a whole pool."""

from concurrent.futures import BrokenExecutor

from sojourn.errors import ErrorKind, SojournError


class PacketError(SojournError):
    """One packet has no result, for a reason other than an exception that it raised. The other packets continue."""


class LedgerError(SojournError):
    """The ledger is in use, belongs to other work, or cannot be read or written."""

    def __init__(self, message: str, kind: ErrorKind = ErrorKind.REFUSED) -> None:
        super().__init__(message, kind)


class PoolError(SojournError, BrokenExecutor):
    """No packet can run."""
