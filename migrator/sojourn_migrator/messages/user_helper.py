"""The requests that a migrator sends to a user helper."""

from sojourn.model.record import Record, User
from sojourn.rpc import envelope
from sojourn_migrator.messages.files import Look, Sign, Use


class Become(envelope.Ask[int], frozen=True):
    """Answered with the deputy's PID."""

    user: User


class Objection(Record, frozen=True):
    cause: str
    certain: bool = True  # or the check itself has failed


class Vet(envelope.Ask[Objection | None], frozen=True):
    """Of a deputy that stays root. If it has no answer in time, it ends."""

    user: User
    allowed_groups: tuple[str, ...] | None
    seconds: float


class Describe(envelope.Ask[tuple[Look, ...]], frozen=True):
    uses: tuple[Use, ...]
    digests: frozenset[bytes] = frozenset()
    flush: bool = False  # so that another client of the share sees all that was written


class Open(envelope.Ask[int | None], frozen=True):
    """For the migrator to borrow, until the next `Open`. None if it is no longer as it looked."""

    path: bytes
    look: Look


class Begins(envelope.Ask[bool], frozen=True):
    """Whether a file still begins with all that it held when it looked so. With `cut`, the rest then goes."""

    path: bytes
    look: Look
    cut: bool = False


class Newer(envelope.Ask[tuple[bytes, ...]], frozen=True):
    """Some of the user's files, and folders, at or below these folders that have changed since a time."""

    folders: tuple[bytes, ...]
    since: float


class Plant(envelope.Ask[tuple[int | None, ...]], frozen=True):
    """Signs last until `Uproot` or the deputy's end. The reply has each one's device, or None if it cannot be made."""

    signs: tuple[Sign, ...]


class Uproot(envelope.Ask[None], frozen=True):
    pass


class Seek(envelope.Ask[tuple[bool, ...]], frozen=True):
    signs: tuple[Sign, ...]
