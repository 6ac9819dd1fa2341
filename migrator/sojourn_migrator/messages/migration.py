"""The requests and records that the source and the destination of a move exchange.

The step numbers are those of "A move" in docs/architecture.md. The two migrators may run different versions, so only
ever add to these messages.
"""

from typing import Annotated

from msgspec import Meta, field

from sojourn.model.hosts import Contact, SegmentNames
from sojourn.model.reasons import Reason
from sojourn.model.record import MoveId, Record
from sojourn.model.tasks import Checkpoint, StreamPosition, TaskSpec
from sojourn.protocol import Verdict
from sojourn.rpc.envelope import Call
from sojourn.rpc.versions import FIRST
from sojourn_migrator.memory.shared_objects import MAX_OBJECTS
from sojourn_migrator.messages.file_view import FileView
from sojourn_migrator.messages.files import FileInfo, OpenFile, Sharing, SharingProbe
from sojourn_migrator.messages.keeper import HostWrite, RuntimeState
from sojourn_migrator.messages.own_folders import OwnImage
from sojourn_migrator.messages.run_figures import RunFigures

Reasons = tuple[Reason, ...]


class HostProperties(Record, frozen=True):
    """The properties of the source that a task relies on. The source sends them in `Offer` for comparison."""

    machine: str  # the architecture, as `uname -m` prints it
    cpu_features: frozenset[str]  # the processor's instruction sets
    criu_version: str
    network: str  # a summary of the [network] settings
    criu_cpuinfo: bytes = field(default=b"", name="processor")  # CRIU's description of the processor


class Capabilities(Record, frozen=True):
    """A migrator's reply to `GetCapabilities`, which lists what its version of Sojourn can do.

    The defaults describe the first release, which refuses that request.
    """

    features: frozenset[str] = frozenset()  # the names are in `sojourn_migrator.supplements.features`
    stream_version: int = FIRST  # the newest version of the page stream that the migrator speaks


class GetCapabilities(Call[Capabilities], frozen=True):
    """A migrator asks another for its `Capabilities`, before it offers a move or a checkpoint's replica.

    The sender must ask first, because an older migrator silently ignores the fields that it does not know.
    """

    wire_name = "Greet"


class FindView(Call[FileView], frozen=True):
    """Before its offer, the source of a task with a home asks what the task's paths would lead to there."""

    spec: TaskSpec


class Offer(Call[Reasons], frozen=True):
    """Step 1: the source asks the destination to take a task.

    The reply lists the reasons against the move. An empty reply means that the destination has reserved memory and disk
    space, and has built the pod, unless `check_only` is set.
    """

    move: MoveId
    spec: TaskSpec
    epoch: int
    moves: int  # how often the task has moved so far
    source_host: HostProperties = field(name="traits")
    memory_bytes: int
    disk_bytes: int
    stream_key: bytes  # the key that encrypts the page stream
    check_only: bool = False  # Only list the reasons against the move, and build no pod.
    checkpoints: tuple[Checkpoint, ...] = ()
    # The task comes from a checkpoint, and not from a running copy.
    is_restore: bool = field(default=False, name="restores")
    rewind: StreamPosition = StreamPosition()  # where the latest restore set the task's input and output back to
    names: SegmentNames | None = None  # the names of the tasks in the segment, for the pod's /etc/hosts
    # Most of the task's memory goes to the lazy page store, and not into CRIU's images.
    lazy_pages: bool = field(default=False, name="hides")
    stream_version: int = FIRST
    own_image: OwnImage | None = None  # This is None if the task's own folders travel file by file.
    undo_mark: int = 0  # the task's present mark in its job's undo log
    lost_cpu_seconds: float = 0.0  # the CPU time of the work that restarts have repeated
    figures: RunFigures | None = None  # These are shown until the destination's keeper has reported its own.


class KeepsOwnDevice(Call[bool], frozen=True):
    """After its offer, the source asks whether the task's image will have the same device number on the destination."""

    move: MoveId


class ExpectSharedMemory(Call[None], frozen=True):
    """During pre-copy, the source names shared memory objects whose pages it is about to send."""

    move: MoveId
    names: Annotated[dict[Annotated[int, Meta(ge=0)], bytes], Meta(max_length=MAX_OBJECTS)]  # by inode number


class IsMoveTraceable(Call[bool], frozen=True):
    """After its offer, the source asks whether the balancer would know to look for the task on the destination.

    That is so if the two hosts last heard from the balancer at about the same time, or if the destination can report
    the move now. `sojourn.protocol.contact` gives the reason.
    """

    contact: Contact | None  # This is the source's.


class RequiredFile(Record, frozen=True):
    """One file that the task needs, as the source sees it. The source sends these in `CompareFiles`."""

    file: OpenFile = field(name="use")
    info: FileInfo = field(name="look")  # as the source's user helper found the file
    sharing: Sharing = Sharing.UNTESTED  # for a working folder itself, or for a written or locked file's folder
    # The words with which a message names the process that uses the file.
    process_label: str = field(default="It", name="holder")
    locked: bool = False  # The task has a lock on the file, so a copy of the file will not do.
    # In a checkpoint with an undo log: each position to which the task has read this folder, and a hash of the rest.
    listings: tuple[tuple[int, bytes], ...] = ()


class FindProbes(Call[tuple[bool, ...]], frozen=True):
    """The source asks the destination to look for probes, to learn which folders the two hosts share.

    The reply says for each probe whether the destination sees it.
    """

    wire_name = "Seek"
    move: MoveId
    probes: tuple[SharingProbe, ...] = field(name="signs")


class FileComparison(Record, frozen=True):
    """The destination's reply to `CompareFiles`, which tells the source which files are not the same there."""

    reasons: Reasons  # the reasons against the move
    undecided: frozenset[bytes]  # The source must ask again, with the digests of these files.
    # These files are missing or different, so they must travel with the task.
    to_copy: frozenset[bytes] = field(default=frozenset(), name="wanted")
    notes: Reasons = ()  # remarks for the user that do not prevent the move

    def __add__(self, other: "FileComparison") -> "FileComparison":
        undecided, to_copy = self.undecided | other.undecided, self.to_copy | other.to_copy
        return FileComparison(self.reasons + other.reasons, undecided, to_copy, self.notes + other.notes)


class SinceCheckpoint(Record, frozen=True):
    """The source of a restore adds this to `CompareFiles`, to say that the files are described as of a checkpoint.

    There is no running task to examine, so the destination works out by itself how the files have changed since.
    """

    host: str  # where the checkpoint was taken
    taken_at: float
    truncate: bool = False  # A file that has only grown since the checkpoint may be truncated to its old size.
    # Truncate such files during this comparison, instead of only checking them.
    truncate_now: bool = field(default=False, name="now")
    # The task has not run since the checkpoint, so any growth is another writer's.
    not_run_since: bool = field(default=False, name="stood_still")
    accepts_changes: bool = False  # The user wants the task to go on with its files as they are.
    ran_until: float | None = (
        None  # If the task has run on after the checkpoint, this is when it stopped at the latest.
    )


class CompareFiles(Call[FileComparison], frozen=True):
    """The source asks the destination to compare the task's files with its own, in step 1 and again in the freeze.

    The reply says which files prevent the move, which need a digest to decide, and which must be copied.
    """

    wire_name = "Compare"
    move: MoveId
    files: tuple[RequiredFile, ...] = field(name="needs")
    frozen: bool  # The task is frozen, so this comparison is the final one.
    kernel_features: frozenset[str] = frozenset()  # those that the task relies on
    since: SinceCheckpoint | None = None
    host_writes: tuple[HostWrite, ...] = ()
    home_watches: tuple[bytes, ...] = ()  # as in `RuntimeState`


class ExpectedProcessState(Record, frozen=True):
    """The state of the frozen task, apart from its ordinary files, that the restored copy must match.

    The source sends it in `RestoreCopy`, and the destination checks the copy against it.
    """

    kernel_files: frozenset[OpenFile] = field(name="kernel_uses")  # the task's open files in /proc, /sys and /dev
    parents: dict[int, int]  # the PID of each process's parent, by the process's own PID


class RestoreCopy(Call[Reasons], frozen=True):
    """Step 4: the source, having sent the whole page stream, asks the destination to restore a copy of the task.

    An empty reply means *ready*: the copy is verified, and waits at CRIU's post-restore pause. Otherwise the reply
    lists the reasons why the destination has discarded the copy.
    """

    wire_name = "Restore"

    move: MoveId
    runtime: RuntimeState = field(name="baggage")
    expected: ExpectedProcessState = field(name="outline")


class GoReply(Record, frozen=True):
    """The destination's reply to `Go`, which tells the source whether the copy has run, never will, or may yet."""

    verdict: Verdict
    reasons: Reasons = ()
    running_seconds: float | None = None  # how long ago the task resumed
    is_unknown: bool = False  # The destination has no record of the move, and so will never decide it.


class Go(Call[GoReply], frozen=True):
    """Step 5: the source hands the right to run the task to the destination, under the new `epoch`.

    The source repeats the request until the verdict in the reply is final.
    """

    move: MoveId
    epoch: int


class CloseMove(Call[None], frozen=True):
    """The source tells the destination that it has finished with the move, whatever the outcome.

    The destination then discards a copy that never got the right to run, and forgets the move.
    """

    wire_name = "Close"

    move: MoveId


class IsMoveActive(Call[bool], frozen=True):
    """Either side of a move asks the other whether the move is still under way, to notice a peer that has given up.

    A source replies True until it has finished with the move. A destination replies True while the move is undecided.
    """

    wire_name = "Inquire"

    move: MoveId
    # The question is for the source. Both sides of a restore can be on one host.
    to_source: bool = field(default=False, name="of_source")
