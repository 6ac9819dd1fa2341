"""The requests that a migrator sends to a pod's keeper, their replies, and the names in a pod that both rely on.

Every request goes from a migrator to a keeper on the same host, over the keeper's Unix socket. The *source* and the
*destination* are the migrators on the two sides of a move, and a checkpoint is dumped as a move is. A keeper outlives
upgrades and so may be older than its migrator: only ever add to this module.
"""

from msgspec import field

from sojourn.messages.task_requests import Attachment
from sojourn.model.reasons import Reason
from sojourn.model.record import Record
from sojourn.model.signals import MEMORY_HOLD, OWNER_HOLD, SHARE_HOLD, SUSPEND_HOLD, SignalRequest
from sojourn.model.tasks import Launch, TerminalSize
from sojourn.protocol import signals
from sojourn.rpc.envelope import Call
from sojourn_migrator.messages.run_figures import RunFigures

# These files are in the pod's folder on the host.
SOCKET = "keeper.sock"
EXIT_FILE = "exit"
PLAIN_PROCESSES_FILE = "strays"  # lists the plain processes that were dumped
LOG_FILE = "keeper.log"
# A tmpfs in the pod's folder. It is mounted only in the pod's mount namespace, so it disappears with the pod, and the
# migrator reaches it through /proc/KEEPER/cwd.
SCRATCH = "scratch"
IMAGES = f"{SCRATCH}/images"
# Among the images, a file with this prefix and a PID lists the memory areas of that process that CRIU must skip,
# because they travel as lazy pages.
LAZY_AREAS_PREFIX = "hidden-"
# Among the images, a file with this prefix, a device and an inode names a shared memory object that CRIU must skip.
PRECOPIED_PREFIX = "precopied-"
# On the destination, this folder has the lazy pages of each process, in a file named after the PID. Two more files,
# with the suffixes below, list the address ranges that are stored and those that had huge pages.
LAZY_PAGE_STORE = f"{SCRATCH}/store"
STORED_SUFFIX, HUGE_SUFFIX = ".held", ".huge"
# The folders that travel with a task. AREAS maps each one's place in the pod's folder to the path that the task sees.
SUPPORT_FOLDER = "/run/sojourn/pod"  # holds the shepherd, the usher, and the copies of files that came with the task
AREAS = {"own": SUPPORT_FOLDER, "tmp": "/tmp", "var-tmp": "/var/tmp", f"{SCRATCH}/shm": "/dev/shm"}
SCRIPT = "script"  # the name of a batch job's script in SUPPORT_FOLDER
# The image of the task's own folders, and where the keeper mounts it. Its folders then cover those of AREAS.
OWN_IMAGE_AREA = "own-folders"
OWN_IMAGE, OWN_MOUNT = f"{OWN_IMAGE_AREA}/image", f"{SCRATCH}/own-folders"
UNPACKED_FOLDERS = f"{OWN_IMAGE_AREA}/unpacked"  # has copies of an ended task's /tmp and /var/tmp, if they are small
# A pod sees these folders empty. Otherwise libc would map the name service caches in them, and after a move would go on
# trusting a copy that nobody updates.
HIDDEN_FOLDERS = ("/run/nscd", "/var/lib/sss/mc")

# When PIDs wrap around, the kernel starts again at 300. A task that starts there never has a lower PID, so on every
# later host the lower PIDs are free for CRIU's own processes.
FIRST_TASK_PID = 300
MOVE_HOLD, LOCK_HOLD, RESTORE_HOLD = "move", signals.LOCK_HOLD, signals.RESTORE_HOLD
LEASE_HOLD, DOUBT_HOLD = "lease", signals.DOUBT_HOLD  # These two holds apply to one copy, and do not travel.
# The holds that `KeeperStatus` reports, besides LEASE_HOLD.
SHOWN_HOLDS = frozenset({LOCK_HOLD, SUSPEND_HOLD, RESTORE_HOLD, OWNER_HOLD, DOUBT_HOLD, MEMORY_HOLD, SHARE_HOLD})
KEEPALIVE_SECONDS = 10.0  # how long a keeper waits for the next `KeepAlive` before it rolls back
CRIU_SECONDS = 600.0  # the time limit for one step of CRIU's


class FileLock(Record, frozen=True):
    """A task's lock on a file outside the pod, which other hosts could lock too.

    The source lists these locks in `RuntimeState`, and the destination's keeper takes them again.
    """

    pid: int
    fd: int
    kind: str  # as /proc names it: FLOCK, POSIX, OFDLCK or LEASE
    exclusive: bool
    start: int
    length: int  # 0 means up to the end of the file
    path: str  # for messages only, and possibly shortened
    process_label: str = field(name="holder")  # the words with which a message names the process
    whole_path: bytes = b""
    overlaps: bool = False  # The destination takes the lock while the source still has it, so it never lapses.


class HostWrite(Record, frozen=True):
    """A file in a system folder that a task has written. It stands for all such files on the same mount."""

    host: str  # the host whose file it is
    path: bytes


class TerminalInput(Record, frozen=True):
    """The input that waits in a task's terminal and that the task has not read yet.

    The source's keeper puts it in `RuntimeState`, and the destination's keeper feeds it to the new terminal.
    """

    lines: tuple[bytes, ...] = ()  # the complete lines
    partial_line: bytes = field(default=b"", name="rest")  # the input after the last line end
    backlog: bytes = b""  # input for which the terminal has had no room yet
    stopped: bool = False  # The terminal's foreground process group was stopped by ^Z.


class RuntimeState(Record, frozen=True):
    """The state that travels with a task besides CRIU's images and the task's files.

    The source's keeper returns it from `DumpTask`. It reaches the destination's keeper in `RestoreTask`, by way of the
    two migrators, and of the checkpoint's file in the case of a restore.
    """

    shepherd_pid: int
    last_pid: int  # the PID namespace's ns_last_pid
    pipe_inodes: tuple[int, int, int]  # of standard input, output and error
    pipe_sizes: tuple[int, int, int]
    unread_input: bytes
    input_offset: int  # how many bytes of input the task has been given
    input_ended: bool
    cpu_seconds: float
    has_inner_connections: bool = field(name="has_connections")  # whether the task has connections to itself
    first_pid: int  # the PID of the user's command
    holds: tuple[str, ...] = ()
    locks: tuple[FileLock, ...] = ()  # These are taken again once the source's copy has gone.
    # The monotonic and boot time clocks of a plain process, which has no shepherd yet. None for a task in a pod.
    clocks_ns: tuple[int, int] | None = None
    # The ids of the latest signal requests, so that none is carried out twice.
    signal_ids: tuple[int, ...] = field(default=(), name="tokens")
    ticket: int = 0  # the number of the latest `Attach`
    seen_cursor: int = 0  # how far the attached command has read the output
    output_cursor: int = 0  # the end of the output at the time of the dump
    terminal_input: TerminalInput = field(default=TerminalInput(), name="typed")
    terminal_name: str = ""  # the name by which CRIU's images refer to the terminal
    supplements: tuple[str, ...] = ()  # the names of the supplements that saved an image among CRIU's
    host_writes: tuple[HostWrite, ...] = ()
    # On the home, a path on each mount on which the task's inotify watches report other programs' changes.
    home_watches: tuple[bytes, ...] = ()
    figures: RunFigures | None = None  # This is None from a keeper of version 0.1.0, here and in the next two records.


class ExitRecord(Record, frozen=True):
    """How a task ended. The keeper writes it to `EXIT_FILE` before it exits, and the migrator reads it from there."""

    exit_code: int
    ended_at: float
    cpu_seconds: float
    seen_cursor: int = 0  # how far the attached command has read the output
    reasons: tuple[Reason, ...] = ()
    # The exit code is not the task's own: it failed just after CRIU was killed in it, or its own folders lost data.
    lost: bool = False
    left_folders: tuple[str, ...] = ()  # the folders of the image in which the task has left files
    figures: RunFigures | None = None
    exit_signal: int = 0  # the signal that ended the first process


class KeeperStatus(Record, frozen=True):
    """The keeper's report to its migrator on the task's present state. It is the reply to several requests."""

    started: bool  # whether the task has been started or resumed in this pod
    holds: tuple[str, ...]
    cpu_offset_seconds: float  # Add the cgroup's own count to get the CPU time of the task's whole life.
    reasons: tuple[Reason, ...] = ()  # why the task is held
    figures: RunFigures | None = None


class SetOutputLimit(Call[None], frozen=True):
    """The migrator gives the keeper a new limit for the task's spool."""

    limit_bytes: int


class GetStatus(Call[KeeperStatus], frozen=True):
    """The migrator asks for the keeper's status. If the task is being started, the reply waits for the outcome."""


class GetFeatures(Call[frozenset[str]], frozen=True):
    """The migrator asks which features the keeper's version has. A keeper of protocol version 1 refuses to answer.

    The reply has names from `sojourn_migrator.supplements.features`.
    """


class SetLease(Call[KeeperStatus], frozen=True):
    """The migrator tells the keeper until when the balancer's lease lets the task run.

    The keeper freezes the task whenever it has no valid lease. The reply is the status under the new lease.
    """

    wire_name = "Lease"
    until: float  # on the host's CLOCK_BOOTTIME


class HoldAsStale(Call[KeeperStatus], frozen=True):
    """The migrator tells the keeper that this copy of the task may be stale, because another may have run elsewhere.

    The keeper places `DOUBT_HOLD`, so that the copy does not resume by itself when its move is rolled back. The reply
    is the new status.
    """

    wire_name = "Doubt"


class SetGuest(Call[KeeperStatus], frozen=True):
    """The migrator tells the keeper whether the task is a guest, which gives way when the host is short of memory."""

    is_guest: bool
    oomd_watches_swap: bool = False


class HoldForLoss(Call[KeeperStatus], frozen=True):
    """The migrator tells the keeper that the task has lost a lock or a file with the server on its home.

    The keeper places `LOCK_HOLD`, which only `sojourn resume` then lifts. The reply is the new status.
    """

    reasons: tuple[Reason, ...]


class GetHostWrites(Call[tuple[HostWrite, ...]], frozen=True):
    """The source asks the keeper of a task that has a home what the task has written in system folders."""


class WatchEntries(Call[None], frozen=True):
    """The migrator tells the keeper what its search of the system folders has found that the task's user can change."""

    entries: tuple[tuple[bytes, int], ...]  # each path, and how many levels of unwritable folders to search below it
    incomplete_points: tuple[bytes, ...]  # the mounts on which the search could not finish


class StartCommand(Call[None], frozen=True):
    """The migrator asks the keeper of a new pod to start the task's command.

    The reply comes once the command or its wrapper has been executed, or with `staged` once the checks have passed.
    """

    wire_name = "Start"

    launch: Launch
    staged: bool = False  # Only check the working folder and the command, and wait for `StartStaged`.
    wrapper: str = ""  # the program that jobs.wrapper names, which is run with the command as its arguments
    figures: RunFigures = RunFigures()  # what remains of an earlier attempt, for a task that starts again


class StartStaged(Call[None], frozen=True):
    """The migrator asks the keeper to run the command of a staged `StartCommand`.

    The reply comes once the command has been executed. The request does nothing if no start is staged.
    """

    wire_name = "Begin"

    arguments: tuple[bytes, ...] = ()  # the command for an rsh slot, which is not known until now


class ReplayFrames(Call[None], frozen=True):
    """The source tells its keeper that the task now runs elsewhere.

    The keeper then forwards to the task the network frames that arrived for it during the freeze.
    """

    wire_name = "Replay"


class RetakeLocks(Call[KeeperStatus], frozen=True):
    """The destination asks its keeper to take the task's file locks again, now that the source's copy has gone.

    The reply is the new status. If a lock was lost or its file has changed, `LOCK_HOLD` stays and the status says why.
    """

    wire_name = "Relock"


class DeliverSignals(Call[KeeperStatus | None], frozen=True):
    """The migrator asks the keeper to carry out signal requests, such as signals, suspensions and cancellations.

    The reply is the new status, or None if a dump has begun, in which case none of the requests was carried out. A
    keeper of protocol version 1 replies None from `PrepareDump` on, and so also during pre-copy.
    """

    wire_name = "Tell"

    requests: tuple[SignalRequest, ...] = field(name="notices")


class Attach(Call[Attachment], frozen=True):
    """The migrator tells the keeper that a user's command is attaching to the task's input and output.

    The reply has a new ticket, which makes all earlier tickets invalid, and the positions at which to continue.
    """


class Resize(Call[None], frozen=True):
    """The migrator asks the keeper to set the size of the task's terminal, if the task has one."""

    window: TerminalSize
    redraw: bool  # Set another size first, so that the program draws its screen again.


class WriteInput(Call[int | None], frozen=True):
    """The migrator passes the keeper some standard input for the task. Empty `data` means the end of the input.

    The reply is the offset of the next byte that the keeper wants, or None once the input is closed. The keeper may
    take only part of the data, and takes none during a dump, so the rest must be sent again.
    """

    wire_name = "Feed"
    offset: int  # the position of `data` in the whole input
    data: bytes
    wait_seconds: float  # how long to wait for room in the pipe or terminal
    ticket: int = 0  # from the reply to `Attach`


class AwaitOutput(Call[bool], frozen=True):
    """The migrator asks the keeper to reply when the spool has output beyond `cursor`, or after `wait_seconds`.

    The reply is True, once and only to a request with a ticket, if ^Z was typed at the task's terminal.
    """

    cursor: int
    wait_seconds: float
    ticket: int | None = None  # from the reply to `Attach`, or None for a reader that is not attached


class PrepareDump(Call[None], frozen=True):
    """The source asks its keeper to get ready for a dump, and to roll back any earlier dump. The task keeps running.

    From now until `Commit`, the keeper rolls back by itself if this connection closes or `KeepAlive` stops coming.
    """


class KeepAlive(Call[None], frozen=True):
    """The source tells its keeper that it is still at work on the move, which puts off the keeper's own rollback."""

    wire_name = "Renew"


class DumpResult(Record, frozen=True):
    """The keeper's reply to `DumpTask`, which gives the source the state to send along with CRIU's images."""

    runtime: RuntimeState = field(name="baggage")
    frozen_at: float  # on the host's monotonic clock
    watched_paths: tuple[bytes, ...] = ()  # the shortest paths of the host's files that inotify watches


class DumpTask(Call[DumpResult], frozen=True):
    """The source asks its keeper to dump the task with CRIU, after `PrepareDump`.

    The reply means that the images are written, and that the task is frozen under `MOVE_HOLD` with its link down.
    """

    wire_name = "Dump"

    quiet_seconds: float = 0.0  # The task first runs this long with its link down, so that no new connection arrives.
    # Keep CRIU from reading the memory of large processes, which travels as lazy pages instead.
    lazy_pages: bool = field(default=False, name="hides")
    # The processes that pre-copy has tracked. With `lazy_pages`, they count as large whatever their size.
    tracked_pids: tuple[int, ...] = field(default=(), name="followed")


class GetObstacles(Call[tuple[Reason, ...]], frozen=True):
    """The source asks its keeper why `DumpTask` failed with an error of the kind REFUSED. The reply has the reasons."""


class AwaitStop(Call[None], frozen=True):
    """The source asks its keeper to reply once the dump has stopped the task and listed the lazy memory areas.

    The source can then read the task's pages while CRIU is still at work. The reply also comes if the dump fails or is
    rolled back.
    """


class AwaitLazyPages(Call[None], frozen=True):
    """The source asks its keeper to reply once all lazy pages from the task's previous move have been loaded."""

    wire_name = "AwaitFill"


class CreateUserfaultfds(Call[dict[int, int]], frozen=True):
    """The source asks its keeper for a userfaultfd of each of these processes, to track their writes in pre-copy.

    The reply maps each PID to the descriptor's number in the keeper, and leaves out any process that cannot safely
    create one. The keeper holds the descriptors open until the next such request, or a rollback.
    """

    wire_name = "Watch"

    pids: tuple[int, ...] = ()


class Throttle(Call[None], frozen=True):
    """The source asks its keeper to slow the task down during pre-copy, by freezing it for part of the time.

    The throttling lasts until the next `Throttle`, `CreateUserfaultfds`, `DumpTask` or rollback.
    """

    wire_name = "Slow"

    speed: float  # The share of the time in which the task runs. A speed of 0 freezes it, but only for a moment.


class CheckOwnFolders(Call[None], frozen=True):
    """The migrator asks the keeper of a pod with an image whether every write to that image has succeeded.

    If one has failed, the keeper kills the task, which is then lost, and the request fails with the reason.
    """


class HasKeptOwnDevice(Call[bool], frozen=True):
    """The destination asks its keeper whether the task's image has got the device number that it had before."""


class Commit(Call[None], frozen=True):
    """The source tells its keeper never to resume the dumped task by itself: from now on only `RollBack` does that.

    The request fails if the keeper has resumed the task already.
    """

    wire_name = "Seal"


class RollBack(Call[None], frozen=True):
    """The migrator asks the keeper to abandon the dump, if there is one, and to let the task continue on this host."""

    only_committed: bool = field(default=False, name="only_sealed")  # Do nothing unless the dump is committed.


class PrepareRestore(Call[None], frozen=True):
    """The destination asks the keeper of a new pod to start CRIU ahead of the freeze, ready for `RestoreTask`."""


class CreateSharedMemory(Call[dict[int, int]], frozen=True):
    """The destination asks its keeper for a memfd for each shared memory object that is to be pre-copied.

    The reply has the descriptors' numbers in the keeper, which hands the memfds to CRIU in the restore.
    """

    names: dict[int, bytes]  # by the inode number on the source


class RestoreTask(Call[None], frozen=True):
    """The destination asks its keeper to restore the task from the images that have arrived.

    The reply means that CRIU waits at its post-restore pause, where the copy has not run a single instruction.
    """

    wire_name = "Restore"

    runtime: RuntimeState = field(name="baggage")
    image_bytes: int  # The size of the images. CRIU frees large images while it reads them.


class Resume(Call[str | None], frozen=True):
    """The destination asks its keeper to let the restored copy run on from CRIU's post-restore pause.

    The reply is None if the copy has run or may have. Otherwise it is a sentence that says why the copy never will. A
    repeated request gets the same reply.
    """


class GetResumeErrorKind(Call[str], frozen=True):
    """The destination asks its keeper about a `Resume` that failed. The reply is the failure's `ErrorKind`."""
