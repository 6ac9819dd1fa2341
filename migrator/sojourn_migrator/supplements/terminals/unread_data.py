"""Carries the unread data in the pseudo-terminals that a task has created, as `script`, `expect` and `tmux` do.

CRIU reads at most 16 KiB of that data and no half-typed line, and writes it to the copy with echo and output processing
on. After a rollback, CRIU gives nothing back, and leaves the task's terminals non-blocking. The keeper therefore
empties the terminals before CRIU reads them, and fills them again on whichever host the task resumes.
"""

import fcntl
import os
import re
import select
import termios
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum

from msgspec import field
from msgspec.structs import replace

from sojourn.model.record import Record
from sojourn_migrator.linux import line_discipline, syscalls
from sojourn_migrator.native import programs
from sojourn_migrator.refusal import Refusal
from sojourn_migrator.supplements import late_rollback
from sojourn_migrator.supplements.base import Descriptor, StoppedTask, Supplement, TaskProcesses
from sojourn_migrator.supplements.terminals.ioctls import NUMBER, TIOCGDEV, ioctl_number, is_master

_TERMINAL = re.compile(rb"/dev/(pts/\w+|ptmx|tty)")
_TIOCGPKT, _TIOCGEXCL, _TIOCGPTPEER = 0x80045438, 0x80045440, 0x5441


class FlowControl(IntEnum):
    """Says whether a terminal's output is suspended, and by what."""

    OPEN = 0
    STOP_KEY = 1  # ^S
    TCFLOW = 2


class SavedTerminal(Record, frozen=True):
    """Records the state and the unread data of one pseudo-terminal."""

    pid: int
    fd: int  # the descriptor of the master
    is_hung_up: bool  # whether the slave has been closed
    is_exclusive: bool = False  # whether TIOCEXCL forbids further opens of the slave
    flow: FlowControl = FlowControl.OPEN
    output: bytes = b""  # the output that the master has not read
    lines: tuple[bytes, ...] = ()  # the complete input lines that the slave has not read
    partial_line: bytes = field(default=b"", name="rest")  # the input after the last line end


class SavedTerminals(Record, frozen=True):
    """Records the task's terminals, and the status flags of their descriptors."""

    terminals: list[SavedTerminal]
    flags: list[tuple[int, int, int]]  # the PID, the number and the status flags of each descriptor


class TerminalContents(Supplement[SavedTerminals]):
    """Empties the task's own terminals for the dump, and fills them again afterwards."""

    name = "terminals"
    rolls_back_late = True

    def inspect(self, task: TaskProcesses) -> str | None:
        for file in filter(is_master, task.descriptors):
            # The task may have closed it.
            with suppress(OSError), syscalls.borrowed_fd(file.pid, file.fd) as master:
                if ioctl_number(master, termios.FIONREAD):
                    return "it has a terminal with unread output"
        return None

    async def save(self, task: StoppedTask) -> SavedTerminals | None:
        saved, masters, in_use = SavedTerminals([], []), dict[int, Descriptor](), set[int]()
        for file in (file for file in task.descriptors if _TERMINAL.fullmatch(file.target)):
            # The ioctl fails for a terminal that has hung up, which has no device.
            with syscalls.borrowed_fd(file.pid, file.fd) as fd, suppress(OSError):
                device = ioctl_number(fd, TIOCGDEV)
                saved.flags.append((file.pid, file.fd, fcntl.fcntl(fd, fcntl.F_GETFL)))
                if is_master(file):
                    masters[device] = file
                else:
                    in_use.add(device)
        try:
            for device, file in masters.items():
                if terminal := _empty(task, file, has_slave=device in in_use):
                    saved.terminals.append(terminal)
        except (Refusal, OSError):
            await self.roll_back(task, saved)
            raise
        return saved if saved.flags else None

    def is_needed(self, saved: SavedTerminals) -> bool:
        return any(pty != SavedTerminal(pty.pid, pty.fd, is_hung_up=False) for pty in saved.terminals)

    async def restore(self, task: StoppedTask, saved: SavedTerminals) -> None:
        for terminal in saved.terminals:
            _fill(terminal)

    async def roll_back(self, task: StoppedTask, saved: SavedTerminals) -> None:
        if not late_rollback.has_run_on(task):
            _set_flags(saved.flags)
            await self.restore(task, saved)
            return
        kept = late_rollback.still_open(task)
        _set_flags([(pid, fd, flags) for pid, fd, flags in saved.flags if (pid, fd) in kept])
        if changed := [pty for pty in saved.terminals if (pty.pid, pty.fd) in kept and _has_contents(pty)]:
            # Filling a terminal changes its modes for a moment, which a running task could see.
            async with programs.seized(task.children, sorted({pid for pid, _ in kept})):
                with ExitStack() as even_on_error:
                    for terminal in changed:
                        even_on_error.callback(_fill_in_front, terminal)


def _has_contents(terminal: SavedTerminal) -> bool:
    return bool(terminal.output or terminal.lines or terminal.partial_line or terminal.flow)


def _set_flags(settings: list[tuple[int, int, int]]) -> None:
    for pid, fd, flags in settings:
        with syscalls.borrowed_fd(pid, fd) as ours:
            fcntl.fcntl(ours, fcntl.F_SETFL, flags)


@contextmanager
def _both_ends(pid: int, fd: int) -> Iterator[tuple[int, int]]:
    """Yield a non-blocking master and slave. Packet mode is off meanwhile, or it would report our changes of mode."""
    with syscalls.borrowed_fd(pid, fd) as master:
        blocks, has_packets = os.get_blocking(master), ioctl_number(master, _TIOCGPKT)
        slave = fcntl.ioctl(master, _TIOCGPTPEER, os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            os.set_blocking(master, False)
            fcntl.ioctl(master, termios.TIOCPKT, NUMBER.pack(0))
            yield master, slave
        finally:
            os.close(slave)
            fcntl.ioctl(master, termios.TIOCPKT, NUMBER.pack(has_packets))
            os.set_blocking(master, blocks)


def _empty(task: StoppedTask, file: Descriptor, *, has_slave: bool) -> SavedTerminal | None:
    """Take the data out of a master's terminal. Return None if the task has not opened the slave yet."""
    with syscalls.borrowed_fd(file.pid, file.fd) as master:
        events = syscalls.poll(master, select.POLLIN | select.POLLPRI)
    terminal = SavedTerminal(file.pid, file.fd, is_hung_up=bool(events & select.POLLHUP))
    # Opening and closing a slave that the task has not opened yet would hang the terminal up.
    is_new = not has_slave and not terminal.is_hung_up
    if events & select.POLLPRI or (is_new and events & select.POLLIN):
        what = "that has input, and whose slave it has not opened yet" if is_new else "whose status it has not read yet"
        raise task.transient_refusal(file.pid, f"has a terminal {what}")
    return None if is_new else _take(terminal)


def _take(terminal: SavedTerminal) -> SavedTerminal:
    with _both_ends(terminal.pid, terminal.fd) as (master, slave):
        output = line_discipline.take_output(master)
        is_exclusive, flow = bool(ioctl_number(slave, _TIOCGEXCL)), _resume_output(slave)
        lines, rest = line_discipline.take_input(slave)
        output += line_discipline.take_output(master)  # These are echoes that were waiting for room.
    return replace(terminal, is_exclusive=is_exclusive, flow=flow, output=output, lines=lines, partial_line=rest)


def _resume_output(slave: int) -> FlowControl:
    """Resume an empty terminal's output, and return what had suspended it. TCOON undoes TCOOFF, but not ^S."""
    if syscalls.poll(slave, select.POLLOUT) & select.POLLOUT:
        return FlowControl.OPEN
    termios.tcflow(slave, termios.TCOON)
    if syscalls.poll(slave, select.POLLOUT) & select.POLLOUT:
        return FlowControl.TCFLOW
    termios.tcflow(slave, termios.TCOOFF)
    termios.tcflow(slave, termios.TCOON)
    return FlowControl.STOP_KEY


def _fill_in_front(older: SavedTerminal) -> None:
    """Put the saved data back in front of what the task has written to the terminal since."""
    newer = _take(older)
    typed = [*newer.lines, newer.partial_line]
    typed[0] = older.partial_line + typed[0]
    lines, rest = (*older.lines, *typed[:-1]), typed[-1]
    flow = newer.flow or older.flow
    _fill(replace(newer, flow=flow, output=older.output + newer.output, lines=lines, partial_line=rest))


def _fill(terminal: SavedTerminal) -> None:
    """Put a terminal's data and state back. If the task has no slave open, closing ours hangs it up again."""
    with _both_ends(terminal.pid, terminal.fd) as (master, slave):
        input_bytes = sum(map(len, (*terminal.lines, terminal.partial_line)))
        line_discipline.make_room(master, slave, max(len(terminal.output), input_bytes))
        line_discipline.put_output(slave, terminal.output)
        excess = line_discipline.put_input(slave, terminal.lines, terminal.partial_line)
        if terminal.flow is FlowControl.TCFLOW:
            termios.tcflow(slave, termios.TCOOFF)
        elif terminal.flow is FlowControl.STOP_KEY:
            line_discipline.press_key(slave, termios.VSTOP)
        line_discipline.write_queued(master, excess)
        if terminal.is_exclusive:
            fcntl.ioctl(slave, termios.TIOCEXCL)
