"""Restores each process's controlling terminal, and its descriptors of /dev/tty.

A process gets its controlling terminal only by being forked after its session's leader has taken that terminal, but
CRIU creates terminals only after it has forked every process. The keeper therefore creates them beforehand, and leaves
symbolic links among the images. `terminal-PID` leads to the slave that a leader opens in native/preload_process_tree.c.
`master-INDEX` holds the keeper's descriptor of a master, for native/preload_open_files.c.

CRIU also fails on /dev/tty unless the leader is in the foreground. native/preload_descriptors.c hides from CRIU that
/dev/tty is a terminal, so that CRIU opens the path like any other.
"""

import fcntl
import os
from contextlib import ExitStack, suppress

from msgspec import field

from sojourn.model.reasons import ReasonCode
from sojourn.model.record import Record
from sojourn_migrator.linux import process_info, syscalls
from sojourn_migrator.supplements import criu_images
from sojourn_migrator.supplements.base import StoppedTask, Supplement, TaskProcesses
from sojourn_migrator.supplements.terminals.ioctls import NUMBER, TIOCGDEV, ioctl_number, is_master

_DEV_TTY = "/dev/tty"
_TIOCGPTN = 0x80045430
_SESSION, _DEVICE = 3, 4  # indexes into `process_info.stat_fields`
_NO_POSITION = 2**64 - 1
_MAX_CRIU_INDEXES = 32  # CRIU opens at most this many terminals to reach the index that it needs.


class PtyMaster(Record, frozen=True):
    """Records how to open the master of one pseudo-terminal."""

    index: int
    path: bytes
    flags: int
    leader: int  # the leader of the session that it controls, or 0 if no process needs it early


class SavedSessions(Record, frozen=True):
    """Records the terminals that the keeper must create before CRIU forks the task's processes."""

    masters: list[PtyMaster]  # in the order of their indexes; empty if CRIU can create them all
    has_dev_tty_open: bool = field(name="has_own_terminal_open")


class ControllingTerminals(Supplement[SavedSessions]):
    """Creates the task's terminals early in a restore, so that each session gets its controlling terminal."""

    name = "controlling-terminals"

    def inspect(self, task: TaskProcesses) -> str | None:
        saved = _examine(task)
        if saved.has_dev_tty_open:
            return f"it has {_DEV_TTY} open"
        return "it has processes on a terminal of its own" if saved.masters else None

    async def save(self, task: StoppedTask) -> SavedSessions | None:
        saved = _examine(task)
        return saved if saved.masters or saved.has_dev_tty_open else None

    def patch(self, task: StoppedTask, saved: SavedSessions) -> None:
        with criu_images.edited_files(task) as files:
            # CRIU numbers a master 2 * index + 1, and has its path in another entry.
            indexes = {2 * master.index + 1: master.index for master in saved.masters}
            ends = (file.tty for file in files if file.tty.tty_info_id in indexes)
            replaced = {end.regf_id: indexes[end.tty_info_id] for end in ends}
            for file in files:
                if file.id in replaced:
                    file.reg.name = f"/dev/pts/master-{replaced[file.id]}"
                elif file.reg.name == _DEV_TTY:
                    file.reg.pos = _NO_POSITION

    async def after_namespaces(self, task: StoppedTask, saved: SavedSessions) -> None:
        with ExitStack() as fillers:  # The kernel allocates the lowest free index, so lower ones are filled.
            for master in saved.masters:
                while ioctl_number(fd := os.open(master.path, master.flags | os.O_NOCTTY), _TIOCGPTN) < master.index:
                    fillers.callback(os.close, fd)
                fcntl.ioctl(fd, syscalls.TIOCSPTLCK, NUMBER.pack(0))
                (task.images / f"master-{master.index}").symlink_to(str(fd))
                if master.leader:
                    (task.images / f"terminal-{master.leader}").symlink_to(f"/dev/pts/{master.index}")

    async def restore(self, task: StoppedTask, saved: SavedSessions) -> None:
        for master in saved.masters:
            os.close(int(os.readlink(task.images / f"master-{master.index}")))


def _examine(task: TaskProcesses) -> SavedSessions:
    relevant = [file for file in task.descriptors if is_master(file) or os.fsdecode(file.target) == _DEV_TTY]
    # Another check refuses a plain process that has a terminal.
    if not relevant or not task.isolation.has_own_terminals:
        return SavedSessions([], False)
    stats = {pid: fields for pid in task.pids if (fields := process_info.stat_fields(pid))}
    # CRIU gives a leader its terminal by itself, but too late for the leader to open /dev/tty.
    openers = {file.pid for file in relevant if not is_master(file)}
    early = (fields for pid, fields in stats.items() if int(fields[_SESSION]) != pid or pid in openers)
    leaders = {int(fields[_DEVICE]): int(fields[_SESSION]) for fields in early}
    masters = {}
    for file in relevant:
        # A running task may have closed it.
        with suppress(OSError), syscalls.borrowed_fd(file.pid, file.fd) as fd:
            if is_master(file):
                index, leader = ioctl_number(fd, _TIOCGPTN), leaders.get(_device(fd), 0)
                masters[index] = PtyMaster(index, file.target, fcntl.fcntl(fd, fcntl.F_GETFL), leader)
            elif file.pid in stats and _device(fd) != int(stats[file.pid][_DEVICE]):
                problem = f"has {_DEV_TTY} open from a terminal that it has since left or lost."
                raise task.refusal(ReasonCode.TERMINAL, file.pid, f"{problem} The task can move once that is closed.")
    needed = any(master.leader or master.index >= _MAX_CRIU_INDEXES for master in masters.values())
    return SavedSessions([masters[index] for index in sorted(masters) if needed], bool(openers))


def _device(fd: int) -> int:
    """Return a terminal's device, or -1 if the terminal has hung up."""
    with suppress(OSError):
        return ioctl_number(fd, TIOCGDEV)
    return -1
