"""What can go wrong with one packet, with a ledger, and with a whole pool."""

from concurrent.futures import BrokenExecutor

from sojourn.errors import ErrorKind, SojournError


class PacketError(SojournError):
    """This packet has no result, for a cause other than an exception of its own. The others go on."""


class LedgerError(SojournError):
    """The ledger is in use, of other work, or cannot be read or written."""

    def __init__(self, message: str, kind: ErrorKind = ErrorKind.REFUSED) -> None:
        super().__init__(message, kind)


class PoolError(SojournError, BrokenExecutor):
    """No packet can run."""
