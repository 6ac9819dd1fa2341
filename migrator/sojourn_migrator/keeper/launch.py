"""Starts the shepherd, and under it the user's command, with all that it would inherit from the user's shell."""

import asyncio
import errno
import fcntl
import os
import resource
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, cast

from msgspec.structs import replace

from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.model.tasks import Launch
from sojourn.system.cgroups import Cgroup
from sojourn_migrator.keeper.kept_task import KeptTask
from sojourn_migrator.keeper.wrapper import Wrapping
from sojourn_migrator.linux import privileges, syscalls
from sojourn_migrator.linux.children import Children
from sojourn_migrator.linux.namespaces import LAST_PID_FILE
from sojourn_migrator.messages.keeper import FIRST_TASK_PID, OWN_FOLDER, RuntimeState, Start
from sojourn_migrator.messages.keeper_config import KeeperConfig

_REPORT_FD = 3
_WRAPPER_WAITS = b"w"
_SHEPHERD = f"{OWN_FOLDER}/shepherd"
_CLOCKS = (time.CLOCK_MONOTONIC, time.CLOCK_BOOTTIME)


async def start(custody: KeptTask, ask: Start) -> None:
    """Returns once the command, or its wrapper, has been executed."""
    charter, streams, launch, loop = custody.charter, custody.streams, ask.launch, asyncio.get_running_loop()
    ends = streams.task_ends
    if (terminal := streams.terminal) and launch.window:
        terminal.resize(launch.window)
        if launch.terminal_modes:
            terminal.set_modes(launch.terminal_modes)
        ends = terminal.task_end, terminal.task_end, terminal.task_end
    ours, theirs = socket.socketpair()
    LAST_PID_FILE.write_text(str(FIRST_TASK_PID - 1))
    pid, status = custody.children.fork(lambda: _child(charter, ask, (*ends, theirs.fileno())))
    theirs.close()
    custody.wrapping = Wrapping(ask.wrapper, launch.arguments[0], pid) if ask.wrapper else None
    with ours:
        ours.setblocking(False)
        if (report := await loop.sock_recv(ours, 8192)) == _WRAPPER_WAITS:
            await _watch_wrapper(custody, ask)
            ours.send(_WRAPPER_WAITS)
            report = await loop.sock_recv(ours, 8192)
    if report:
        raise _not_executed(ask, int(report)) if report.isdigit() else SojournError(report.decode(errors="replace"))
    custody.begin(pid, pid + 1, status)
    if not launch.has_input and not launch.window:
        streams.end_input()


async def rehearse(custody: KeptTask, ask: Start) -> None:
    """Fails as `start` would, as far as can be known without running anything."""

    def attempt() -> str | int:
        syscalls.become(custody.charter.spec.user)
        try:
            _enter_folder(ask)
        except SojournError as error:
            return str(error)
        for name in () if ask.launch.copies_in else ask.launch.needs:
            if number := _find(name, ask.launch)[1]:
                return str(
                    _not_executed(replace(ask, wrapper="", launch=replace(ask.launch, arguments=(name,))), number)
                )
        return 0 if ask.launch.copies_in and not ask.wrapper else _find(_arguments(ask)[0], ask.launch)[1]

    if failure := await custody.children.ask(attempt, cast(type[str | int], str | int), "The look at the folder"):
        raise SojournError(failure) if isinstance(failure, str) else _not_executed(ask, failure)


async def _watch_wrapper(custody: KeptTask, ask: Start) -> None:
    wrapping = custody.wrapping
    assert wrapping is not None

    def mark() -> bytes | None:
        all_marked, path = wrapping.mark_mounts(), b""
        with suppress(OSError), syscalls.acting_as(custody.charter.spec.user):
            os.chdir(ask.launch.folder)
            path = (found := _find(ask.launch.arguments[0], ask.launch)[0]) and os.path.realpath(found)
        return path if (wrapping.mark(path) if path else all_marked) else None

    try:
        found = await asyncio.wait_for(
            custody.children.ask(mark, cast(type[bytes | None], bytes | None), "A look"), 2.0
        )
    except (TimeoutError, SojournError):
        found = None
    wrapping.stop() if found is None else wrapping.watch(found)


def _arguments(ask: Start) -> tuple[bytes, ...]:
    return (os.fsencode(ask.wrapper), *ask.launch.arguments) if ask.wrapper else ask.launch.arguments


def for_adoption(
    charter: KeeperConfig, baggage: RuntimeState, become_criu: Callable[[], None], children: Children
) -> asyncio.Future[int]:
    """Starts a shepherd for a tree that has none, with CRIU as its child."""

    def shepherd() -> None:
        _enter_pod(charter, baggage.clocks_ns)
        os.setsid()
        LAST_PID_FILE.write_text(str(FIRST_TASK_PID // 2))
        if os.fork() == 0:
            become_criu()
        syscalls.close_all_but(set())
        syscalls.become(charter.spec.user)
        os.execve(_SHEPHERD, ["shepherd-of", str(baggage.first_pid)], {})

    LAST_PID_FILE.write_text(str(baggage.shepherd_pid - 1))
    return children.fork(shepherd)[1]


def _not_executed(ask: Start, number: int) -> SojournError:
    if ask.wrapper:
        return SojournError(f"The wrapper {ask.wrapper}, set as jobs.wrapper, cannot be run: {os.strerror(number)}.")
    command = ask.launch.arguments[0].decode(errors="replace")
    if number == errno.ENOENT:
        return SojournError(f"{command}: command not found.", ErrorKind.NO_SUCH_COMMAND)
    return SojournError(f"{command}: {os.strerror(number)}.", ErrorKind.CANNOT_EXECUTE)


def _environment(launch: Launch) -> dict[bytes, bytes]:
    return dict(entry.split(b"=", 1) for entry in launch.environment if b"=" in entry[1:])


def _find(name: bytes, launch: Launch) -> tuple[bytes, int]:
    """The file that execvp would run, or the errno that it would give."""
    number = errno.ENOENT
    folders = [b""] if b"/" in name else _environment(launch).get(b"PATH", b"/bin:/usr/bin").split(b":")
    for path in (os.path.join(folder, name) for folder in folders if name):
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path, 0
        number = errno.EACCES if os.path.exists(path) else number
    return b"", number


def _enter_pod(charter: KeeperConfig, clocks_ns: tuple[int, int] | None = None) -> None:
    Cgroup(charter.cgroup).enter()
    syscalls.setns(charter.network_fd, syscalls.CLONE_NEWNET)
    syscalls.unshare(syscalls.CLONE_NEWUTS | syscalls.CLONE_NEWIPC | syscalls.CLONE_NEWTIME)
    offsets = Path("/proc/self/timens_offsets")
    for clock, wanted, line in zip(_CLOCKS, clocks_ns or (), offsets.read_text().splitlines(), strict=False):
        seconds, nanoseconds = map(int, line.split()[1:])  # this host's own, since offsets count from the machine's
        offset = seconds * 10**9 + nanoseconds + wanted - time.clock_gettime_ns(clock)
        offsets.write_text(f"{clock} {offset // 10**9} {offset % 10**9}\n")
    syscalls.setns(os.open("/proc/self/ns/time_for_children", os.O_RDONLY), syscalls.CLONE_NEWTIME)
    socket.sethostname(charter.spec.hostname)


def _child(charter: KeeperConfig, ask: Start, fds: tuple[int, int, int, int]) -> NoReturn:
    report = fds[_REPORT_FD]
    try:
        _enter_pod(charter)
        if ask.launch.one_stream:
            fds = fds[0], fds[1], fds[1], report
        for number, fd in enumerate([fcntl.fcntl(fd, fcntl.F_DUPFD, _REPORT_FD + 1) for fd in fds]):
            os.dup2(fd, number)
        report = _REPORT_FD
        syscalls.close_all_but({0, 1, 2, _REPORT_FD})
        _inherit(ask.launch)
        syscalls.become(charter.spec.user)
        _enter_folder(ask)
        os.execve(
            _SHEPHERD,
            [b"shepherd-wrapping" if ask.wrapper else b"shepherd", *_arguments(ask)],
            _environment(ask.launch),
        )
    except SojournError as error:
        os.write(report, str(error).encode(errors="replace"))
    except Exception as error:
        os.write(report, f"The task could not be set up: {explain(error)}.".encode(errors="replace"))
    finally:
        os._exit(1)


def _inherit(launch: Launch) -> None:
    os.umask(launch.umask)
    os.setpriority(os.PRIO_PROCESS, 0, launch.nice)
    with suppress(OSError):  # a service manager may shield the migrator from the OOM killer; tasks get no such favour
        Path("/proc/self/oom_score_adj").write_text("0")
    privileges.limit(launch.bounding_set, no_new=launch.no_new_privileges)
    for kind, soft, hard in launch.limits:
        try:
            resource.setrlimit(kind, (soft, hard))
        except ValueError:  # more than this host lets even root have
            most = resource.getrlimit(kind)[1]
            resource.setrlimit(kind, (most if soft == resource.RLIM_INFINITY else min(soft, most), most))


def _enter_folder(ask: Start) -> None:
    try:
        os.chdir(ask.launch.folder)
    except OSError as error:
        raise SojournError(f"The working folder cannot be used: {explain(error)}.") from None
    try:
        if ask.probe:  # it goes before the command can see it; of a staged start, by the hand that made it
            os.lstat(ask.probe) if ask.staged else os.unlink(ask.probe)
    except OSError:
        if not ask.at_home:
            raise SojournError("The working folder is not shared with the host where the command was typed.") from None
