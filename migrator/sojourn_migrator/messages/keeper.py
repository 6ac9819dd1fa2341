"""What a migrator asks of a keeper. A keeper may be older than its migrator: only ever add to this."""

from msgspec import field

from sojourn.messages.task_requests import Attachment
from sojourn.model.reasons import Reason
from sojourn.model.record import Record
from sojourn.model.signals import OWNER_HOLD, SUSPEND_HOLD, SignalRequest
from sojourn.model.tasks import Launch, TerminalSize
from sojourn.protocol import signals
from sojourn.rpc.envelope import Call

# In the pod's folder on the host.
SOCKET = "keeper.sock"
EXIT_FILE = "exit"
PLAIN_PROCESSES_FILE = "strays"  # the plain processes that were dumped
LOG_FILE = "keeper.log"
# Below /proc/KEEPER/cwd: a tmpfs that only the pod's mount namespace has, so it goes when the pod does.
SCRATCH = "scratch"
IMAGES = f"{SCRATCH}/images"
HIDDEN_PREFIX = "hidden-"  # among the images, before a PID: the areas that CRIU is kept from
STORE = f"{SCRATCH}/store"  # what is in those, on the destination: a file for each PID, and two that list ranges
HELD_SUFFIX, HUGE_SUFFIX = ".held", ".huge"
# The folders that travel, and where the task sees them.
OWN_FOLDER = "/run/sojourn/pod"
AREAS = {"own": OWN_FOLDER, "tmp": "/tmp", "var-tmp": "/var/tmp", f"{SCRATCH}/shm": "/dev/shm"}
TRAVELLING_FOLDERS = tuple(folder.encode() for folder in AREAS.values())
# Empty in a pod. libc would map these caches of names, and after a move go on trusting a copy that nobody renews.
HIDDEN_FOLDERS = ("/run/nscd", "/var/lib/sss/mc")

# When PIDs wrap, the kernel starts again at 300. A task that starts there never has a lower one, so on every
# later host those are free for CRIU's own processes.
FIRST_TASK_PID = 300
MOVE_HOLD, LOCK_HOLD, RESTORE_HOLD = "move", signals.LOCK_HOLD, signals.RESTORE_HOLD
LEASE_HOLD, DOUBT_HOLD = "lease", signals.DOUBT_HOLD  # these two are of this copy, and do not travel
SHOWN_HOLDS = frozenset({LOCK_HOLD, SUSPEND_HOLD, RESTORE_HOLD, OWNER_HOLD, DOUBT_HOLD})
LEASE_SECONDS = 10.0
CRIU_SECONDS = 600.0


class FileLock(Record, frozen=True):
    """On a file that other hosts can lock too."""

    pid: int
    fd: int
    kind: str  # as /proc has it: FLOCK, POSIX, OFDLCK or LEASE
    exclusive: bool
    start: int
    length: int  # 0 reaches to the end
    path: str
    holder: str


class TerminalInput(Record, frozen=True):
    """What waits in a terminal for the task to read it."""

    lines: tuple[bytes, ...] = ()
    rest: bytes = b""  # that no line end has followed yet
    backlog: bytes = b""  # that the terminal has had no room for
    stopped: bool = False  # its foreground was stopped by ^Z


class RuntimeState(Record, frozen=True):
    """What travels with a task beside its images and files."""

    shepherd_pid: int
    last_pid: int
    pipe_inodes: tuple[int, int, int]
    pipe_sizes: tuple[int, int, int]
    unread_input: bytes
    input_offset: int
    input_ended: bool
    cpu_seconds: float
    has_connections: bool
    first_pid: int  # of the command itself
    holds: tuple[str, ...] = ()
    locks: tuple[FileLock, ...] = ()  # to be taken again, once the source's copy has gone
    clocks_ns: tuple[int, int] | None = None  # monotonic and boot time, of a tree that has no shepherd yet
    tokens: tuple[int, ...] = ()  # of the last notices that it has had
    ticket: int = 0
    seen_cursor: int = 0
    output_cursor: int = 0
    terminal_input: TerminalInput = field(default=TerminalInput(), name="typed")
    terminal_name: str = ""
    supplements: tuple[str, ...] = ()  # the names of those that have an image among CRIU's


class ExitRecord(Record, frozen=True):
    """The content of the exit file."""

    exit_code: int
    ended_at: float
    cpu_seconds: float
    seen_cursor: int = 0
    reasons: tuple[Reason, ...] = ()
    lost: bool = False  # the status is not the task's own


class KeeperStatus(Record, frozen=True):
    started: bool
    holds: tuple[str, ...]
    cpu_offset_seconds: float  # add the cgroup's own count, for the task's whole life
    reasons: tuple[Reason, ...] = ()  # for its holds


class GetStatus(Call[KeeperStatus], frozen=True):
    pass


class GetFeatures(Call[frozenset[str]], frozen=True):
    """Since version 2 of the protocol. `sojourn_migrator.supplements.features` has the names."""


class SetLease(Call[KeeperStatus], frozen=True):
    wire_name = "Lease"
    until: float  # by the host's CLOCK_BOOTTIME


class HoldAsStale(Call[KeeperStatus], frozen=True):
    """The copy may be stale, so that it must not go on by itself after its move."""

    wire_name = "Doubt"


class Start(Call[None], frozen=True):
    launch: Launch
    probe: bytes | None = None
    at_home: bool = True
    staged: bool = False  # only try the folder, and wait for `Begin`
    wrapper: str = ""


class Begin(Call[None], frozen=True):
    arguments: tuple[bytes, ...] = ()  # of a berth, whose command is not known until now


class ReplayFrames(Call[None], frozen=True):
    """The task runs elsewhere, so what came for it during the freeze can follow it."""

    wire_name = "Replay"


class RetakeLocks(Call[KeeperStatus], frozen=True):
    """The source's copy has gone, and its locks with it."""

    wire_name = "Relock"


class DeliverSignals(Call[KeeperStatus | None], frozen=True):
    """None means that a dump has begun, and that the task has had none of them.

    A keeper of version 1 answers None from `PrepareDump` on, and so also while the task is copied ahead.
    """

    wire_name = "Tell"

    requests: tuple[SignalRequest, ...] = field(name="notices")


class Attach(Call[Attachment], frozen=True):
    pass


class Resize(Call[None], frozen=True):
    window: TerminalSize
    redraw: bool


class WriteInput(Call[int | None], frozen=True):
    wire_name = "Feed"
    offset: int
    data: bytes
    wait_seconds: float
    ticket: int = 0


class AwaitOutput(Call[bool], frozen=True):
    """The reply says, once, that ^Z was typed."""

    cursor: int
    wait_seconds: float
    ticket: int | None = None


class PrepareDump(Call[None], frozen=True):
    """From here the move lasts only while this connection does, and `KeepAlive` keeps coming, until it is sealed."""


class KeepAlive(Call[None], frozen=True):
    wire_name = "Renew"


class DumpResult(Record, frozen=True):
    runtime: RuntimeState = field(name="baggage")
    frozen_at: float  # by the host's monotonic clock


class Dump(Call[DumpResult], frozen=True):
    """Leaves the task frozen, with its link down and the move's hold on it."""

    quiet_seconds: float = 0.0  # for which it first runs on with its link down, so that no new caller comes
    lazy_pages: bool = field(default=False, name="hides")  # the memory of large processes from CRIU
    tracked_pids: tuple[int, ...] = field(default=(), name="followed")  # and of these, whatever their size


class GetObstacles(Call[tuple[Reason, ...]], frozen=True):
    """Why the last `Dump` was answered with an error of the kind REFUSED."""


class AwaitStop(Call[None], frozen=True):
    """Until the dump has stopped the task, and has written down what it hides."""


class AwaitLazyPages(Call[None], frozen=True):
    """Until the task has all its memory, after its last move."""

    wire_name = "AwaitFill"


class CreateUserfaultfds(Call[dict[int, int]], frozen=True):
    """Has each process make a userfaultfd, if it safely can. The keeper has them until it is asked again."""

    wire_name = "Watch"

    pids: tuple[int, ...] = ()


class Throttle(Call[None], frozen=True):
    """Until the dump, or the move's end. A speed of 0 lasts only a moment."""

    wire_name = "Slow"

    speed: float


class Commit(Call[None], frozen=True):
    """From here only `RollBack` resumes the task. Fails if it has resumed already."""

    wire_name = "Seal"


class RollBack(Call[None], frozen=True):
    only_committed: bool = field(default=False, name="only_sealed")


class PrepareRestore(Call[None], frozen=True):
    pass


class Restore(Call[None], frozen=True):
    """As far as the gate, where no instruction of the task has run."""

    runtime: RuntimeState = field(name="baggage")
    image_bytes: int


class Resume(Call[str | None], frozen=True):
    """Opens the gate. The reply is None if the task has run or may have, or else why it never will."""


class GetResumeErrorKind(Call[str], frozen=True):
    """Ask for the `ErrorKind` of the failure that the reply to `Resume` described."""
