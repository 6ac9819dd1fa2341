"""Gives each process its controlling terminal again, and its descriptors of /dev/tty.

A process gets that terminal only by being forked after its session's leader has taken it, but CRIU makes terminals when
all have been forked. So the keeper makes them beforehand, and leaves links for the preload library
in the folder of images:
`terminal-PID` leads to the slave that a leader opens, and `master-INDEX` holds the keeper's descriptor of a master.

CRIU also fails on /dev/tty unless the leader is in the foreground. The preload library hides
from it that /dev/tty is a terminal,
and it then opens the path like any other.
"""

import fcntl
import os
from contextlib import ExitStack, suppress

from sojourn.model.reasons import ReasonCode
from sojourn.model.record import Record
from sojourn_migrator.linux import process_info, syscalls
from sojourn_migrator.supplements import files_image
from sojourn_migrator.supplements.base import Processes, Stopped, Supplement
from sojourn_migrator.supplements.terminals.devices import NUMBER, TIOCGDEV, ask, is_master

_OWN_TERMINAL = "/dev/tty"
_TIOCGPTN = 0x80045430
_SESSION, _DEVICE = 3, 4  # among `strays.stat_fields`
_NO_POSITION = 2**64 - 1
_INDEXES_WITHIN_REACH = 32  # CRIU opens at most this many terminals to come to the index that it needs


class Master(Record, frozen=True):
    index: int
    path: bytes
    flags: int
    leader: int  # of the session that it controls, or 0 if no process needs it early


class Saved(Record, frozen=True):
    masters: list[Master]  # by rising index; empty if CRIU can make them all
    has_own_terminal_open: bool


class Sessions(Supplement[Saved]):
    name = "controlling-terminals"

    def look(self, task: Processes) -> str | None:
        saved = _survey(task)
        if saved.has_own_terminal_open:
            return f"it has {_OWN_TERMINAL} open"
        return "it has processes on a terminal of its own" if saved.masters else None

    async def save(self, task: Stopped) -> Saved | None:
        saved = _survey(task)
        return saved if saved.masters or saved.has_own_terminal_open else None

    def mend(self, task: Stopped, saved: Saved) -> None:
        with files_image.edited(task) as files:
            # CRIU numbers a master 2 * index + 1, and has its path in another entry.
            indexes = {2 * master.index + 1: master.index for master in saved.masters}
            ends = (file.tty for file in files if file.tty.tty_info_id in indexes)
            made = {end.regf_id: indexes[end.tty_info_id] for end in ends}
            for file in files:
                if file.id in made:
                    file.reg.name = f"/dev/pts/master-{made[file.id]}"
                elif file.reg.name == _OWN_TERMINAL:
                    file.reg.pos = _NO_POSITION

    async def prepare(self, task: Stopped, saved: Saved) -> None:
        with ExitStack() as fillers:  # the kernel gives out the lowest free index
            for master in saved.masters:
                while ask(fd := os.open(master.path, master.flags | os.O_NOCTTY), _TIOCGPTN) < master.index:
                    fillers.callback(os.close, fd)
                fcntl.ioctl(fd, syscalls.TIOCSPTLCK, NUMBER.pack(0))
                (task.images / f"master-{master.index}").symlink_to(str(fd))
                if master.leader:
                    (task.images / f"terminal-{master.leader}").symlink_to(f"/dev/pts/{master.index}")

    async def restore(self, task: Stopped, saved: Saved) -> None:
        for master in saved.masters:
            os.close(int(os.readlink(task.images / f"master-{master.index}")))


def _survey(task: Processes) -> Saved:
    relevant = [one for one in task.descriptors if is_master(one) or os.fsdecode(one.target) == _OWN_TERMINAL]
    if not relevant or not task.isolation.has_own_terminals:  # a plain process with a terminal is refused for that
        return Saved([], False)
    stats = {pid: fields for pid in task.pids if (fields := process_info.stat_fields(pid))}
    # CRIU gives a leader its terminal by itself, but too late for the leader to open /dev/tty.
    openers = {one.pid for one in relevant if not is_master(one)}
    early = (fields for pid, fields in stats.items() if int(fields[_SESSION]) != pid or pid in openers)
    leaders = {int(fields[_DEVICE]): int(fields[_SESSION]) for fields in early}
    masters = {}
    for one in relevant:
        with suppress(OSError), syscalls.borrowed_fd(one.pid, one.fd) as fd:  # a running task may have closed it
            if is_master(one):
                index, leader = ask(fd, _TIOCGPTN), leaders.get(_device(fd), 0)
                masters[index] = Master(index, one.target, fcntl.fcntl(fd, fcntl.F_GETFL), leader)
            elif one.pid in stats and _device(fd) != int(stats[one.pid][_DEVICE]):
                problem = f"has {_OWN_TERMINAL} open from a terminal that it has since left or lost."
                raise task.refusal(ReasonCode.TERMINAL, one.pid, f"{problem} The task can move once that is closed.")
    needed = any(master.leader or master.index >= _INDEXES_WITHIN_REACH for master in masters.values())
    return Saved([masters[index] for index in sorted(masters) if needed], bool(openers))


def _device(fd: int) -> int:
    """Return -1 for a terminal that has hung up."""
    with suppress(OSError):
        return ask(fd, TIOCGDEV)
    return -1
