"""What the source of a move and its destination say to each other. Only ever add to it."""

from msgspec import field

from sojourn.model.hosts import SegmentNames
from sojourn.model.reasons import Reason
from sojourn.model.record import MoveId, Record
from sojourn.model.tasks import Checkpoint, StreamPosition, TaskSpec
from sojourn.protocol import Verdict
from sojourn.rpc.envelope import Call
from sojourn.rpc.versions import FIRST
from sojourn_migrator.messages.files import FileInfo, OpenFile, Sharing, SharingProbe
from sojourn_migrator.messages.keeper import RuntimeState

Reasons = tuple[Reason, ...]


class HostProperties(Record, frozen=True):
    """What of a host a task has come to rely on."""

    machine: str
    cpu_features: frozenset[str]
    criu_version: str
    network: str
    processor: bytes = b""  # as CRIU describes it


class Capabilities(Record, frozen=True):
    """What a host's Sojourn can do. The defaults describe the first release."""

    features: frozenset[str] = frozenset()
    stream_version: int = FIRST  # the newest of the page stream


class GetCapabilities(Call[Capabilities], frozen=True):
    """Comes before an offer, since an older destination ignores the fields that it does not know."""

    wire_name = "Greet"


class Offer(Call[Reasons], frozen=True):
    """Step 1. With no reasons against it, the destination has reserved room and built the pod."""

    move: MoveId
    spec: TaskSpec
    epoch: int
    moves: int
    source_host: HostProperties = field(name="traits")
    memory_bytes: int
    disk_bytes: int
    stream_key: bytes
    check_only: bool = False
    checkpoints: tuple[Checkpoint, ...] = ()
    restores: bool = False
    rewind: StreamPosition = StreamPosition()
    names: SegmentNames | None = None
    lazy_pages: bool = field(
        default=False, name="hides"
    )  # most of its memory goes to the store, and not into CRIU's images
    stream_version: int = FIRST


class RequiredFile(Record, frozen=True):
    file: OpenFile = field(name="use")
    info: FileInfo = field(name="look")  # on the source
    sharing: Sharing = Sharing.UNTESTED  # of the working folder, or of a written file's folder
    holder: str = "It"
    locked: bool = False  # so a copy will not do


class FindProbes(Call[tuple[bool, ...]], frozen=True):
    wire_name = "Seek"
    move: MoveId
    probes: tuple[SharingProbe, ...] = field(name="signs")


class FileComparison(Record, frozen=True):
    reasons: Reasons
    undecided: frozenset[bytes]  # ask again, with their digests
    wanted: frozenset[bytes] = frozenset()  # missing or different, so they must come with the task
    notes: Reasons = ()


class SinceCheckpoint(Record, frozen=True):
    """The looks are those of a checkpoint, and no source is there to ask."""

    host: str
    taken_at: float
    truncate: bool = False  # a file that has only grown since may be cut back
    now: bool = False  # and is
    stood_still: bool = False  # the task has not run since


class CompareFiles(Call[FileComparison], frozen=True):
    wire_name = "Compare"
    move: MoveId
    files: tuple[RequiredFile, ...] = field(name="needs")
    frozen: bool
    kernel_features: frozenset[str] = frozenset()
    since: SinceCheckpoint | None = None


class ExpectedProcessState(Record, frozen=True):
    """What of the frozen task its restored copy is held to, beside its files."""

    kernel_files: frozenset[OpenFile] = field(name="kernel_uses")
    parents: dict[int, int]


class RestoreCopy(Call[Reasons], frozen=True):
    """Step 4. No reasons means *ready*."""

    wire_name = "Restore"

    move: MoveId
    runtime: RuntimeState = field(name="baggage")
    expected: ExpectedProcessState = field(name="outline")


class GoReply(Record, frozen=True):
    verdict: Verdict
    reasons: Reasons = ()
    running_seconds: float | None = None  # how long ago the task resumed


class Go(Call[GoReply], frozen=True):
    move: MoveId
    epoch: int


class CloseMove(Call[None], frozen=True):
    """The source is finished with the move."""

    wire_name = "Close"

    move: MoveId


class IsMoveActive(Call[bool], frozen=True):
    """Either side asks the other whether the move is still on."""

    wire_name = "Inquire"

    move: MoveId
    of_source: bool = False  # a restore can have both ends on one host
