"""What the source of a move and its destination say to each other. Only ever add to it."""

from sojourn.model.hosts import Names
from sojourn.model.reasons import Reason
from sojourn.model.record import MoveId, Record
from sojourn.model.tasks import Checkpoint, Rewind, TaskSpec
from sojourn.protocol import Verdict
from sojourn.rpc.envelope import Ask
from sojourn.rpc.versions import FIRST
from sojourn_migrator.messages.files import Look, Sharing, Sign, Use
from sojourn_migrator.messages.keeper import Baggage

Reasons = tuple[Reason, ...]


class Traits(Record, frozen=True):
    """What of a host a task has come to rely on."""

    machine: str
    cpu_features: frozenset[str]
    criu_version: str
    network: str
    processor: bytes = b""  # as CRIU describes it


class Abilities(Record, frozen=True):
    """What a host's Sojourn can do. The defaults describe the first release."""

    features: frozenset[str] = frozenset()
    stream_version: int = FIRST  # the newest of the page stream


class Greet(Ask[Abilities], frozen=True):
    """Comes before an offer, since an older destination ignores the fields that it does not know."""


class Offer(Ask[Reasons], frozen=True):
    """Step 1. With no reasons against it, the destination has reserved room and built the pod."""

    move: MoveId
    spec: TaskSpec
    epoch: int
    moves: int
    traits: Traits
    memory_bytes: int
    disk_bytes: int
    stream_key: bytes
    check_only: bool = False
    checkpoints: tuple[Checkpoint, ...] = ()
    restores: bool = False
    rewind: Rewind = Rewind()
    names: Names | None = None
    hides: bool = False  # most of its memory goes to the store, and not into CRIU's images
    stream_version: int = FIRST


class Need(Record, frozen=True):
    use: Use
    look: Look  # on the source
    sharing: Sharing = Sharing.UNTESTED  # of the working folder, or of a written file's folder
    holder: str = "It"
    locked: bool = False  # so a copy will not do


class Seek(Ask[tuple[bool, ...]], frozen=True):
    move: MoveId
    signs: tuple[Sign, ...]


class Comparison(Record, frozen=True):
    reasons: Reasons
    undecided: frozenset[bytes]  # ask again, with their digests
    wanted: frozenset[bytes] = frozenset()  # missing or different, so they must come with the task
    notes: Reasons = ()


class Since(Record, frozen=True):
    """The looks are those of a checkpoint, and no source is there to ask."""

    host: str
    taken_at: float
    truncate: bool = False  # a file that has only grown since may be cut back
    now: bool = False  # and is
    stood_still: bool = False  # the task has not run since


class Compare(Ask[Comparison], frozen=True):
    move: MoveId
    needs: tuple[Need, ...]
    frozen: bool
    kernel_features: frozenset[str] = frozenset()
    since: Since | None = None


class Outline(Record, frozen=True):
    """What of the frozen task its restored copy is held to, beside its files."""

    kernel_uses: frozenset[Use]
    parents: dict[int, int]


class Restore(Ask[Reasons], frozen=True):
    """Step 4. No reasons means *ready*."""

    move: MoveId
    baggage: Baggage
    outline: Outline


class Answer(Record, frozen=True):
    verdict: Verdict
    reasons: Reasons = ()
    running_seconds: float | None = None  # how long ago the task resumed


class Go(Ask[Answer], frozen=True):
    move: MoveId
    epoch: int


class Close(Ask[None], frozen=True):
    """The source is finished with the move."""

    move: MoveId


class Inquire(Ask[bool], frozen=True):
    """Either side asks the other whether the move is still on."""

    move: MoveId
    of_source: bool = False  # a restore can have both ends on one host
