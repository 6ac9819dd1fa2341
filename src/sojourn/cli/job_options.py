"""The options that `run` and `submit` share, and the request that they describe."""

import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click
from msgspec.structs import replace

from sojourn.cli import keyboard
from sojourn.cli.options import parse_cores, parse_globs, parse_memory_limit, parse_time_limit
from sojourn.client import workdir
from sojourn.entry_point import say
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import commands
from sojourn.model import limits
from sojourn.model.batch import Redirections, TimeLimit
from sojourn.model.patterns import check_pattern
from sojourn.model.record import Record
from sojourn.model.selectors import check_job_name, parse_signal
from sojourn.model.tasks import PRIVATE_FOLDERS, Launch, within
from sojourn.system.umask import current_umask
from sojourn.text import parse_duration

F = TypeVar("F", bound=Callable[..., Any])
_WARNING_SECONDS = 60.0
_MAX_PATH_BYTES = 4095


def _interval(text: str) -> float:
    if (seconds := parse_duration(text)) < limits.MIN_CHECKPOINT_SECONDS:
        raise ValueError(f"it must be at least {limits.MIN_CHECKPOINT_SECONDS:g}s.")
    return seconds


def _file_pattern(text: str) -> bytes:
    if not 0 < len(pattern := os.fsencode(text)) <= _MAX_PATH_BYTES:
        raise ValueError(f"a file's name must have 1 to {_MAX_PATH_BYTES} bytes.")
    if text == "-":
        raise ValueError("leave the option out to keep the stream, or write ./- for a file of that name.")
    check_pattern(pattern)
    return pattern


label_option = click.option("--label", "-l", is_flag=True, help="Begin each line with its task's number.")
escape_option = click.option(
    "--escape",
    metavar="KEY",
    default="^]",
    show_default=True,
    type=keyboard.parse_key,
    help="The key that detaches from the job, or none.",
)
_OPTIONS = (
    click.option("--on", metavar="HOST", help="Start on this host, instead of letting the balancer choose."),
    click.option("--home", metavar="HOST", help="Use the files of this host, instead of those of the host you are on."),
    click.option("--pin", is_flag=True, help="Keep the balancer from moving the job."),
    click.option("--name", metavar="NAME", help="A name that works wherever the id does."),
    click.option(
        "--memory", metavar="SIZE", type=parse_memory_limit, help="Each task's reservation and limit, like 2GiB."
    ),
    click.option("--cpus", metavar="N", default="1", type=parse_cores, help="The cores that each task keeps busy."),
    click.option("--gpus", metavar="N", default=0, type=click.IntRange(0, limits.MAX_GPUS), help="GPUs for each task."),
    click.option("--hosts", metavar="GLOB", multiple=True, help="Use only these hosts, like 'lab-*,big-1'."),
    click.option("--time", metavar="DURATION", type=parse_time_limit, help="Limit the run time, like 30m or 1:30:00."),
    click.option("--warn-signal", metavar="SIG", type=parse_signal, help="Send this signal before the time limit."),
    click.option("--warn-before", metavar="DURATION", type=parse_duration, help="How long before; by default 60s."),
    click.option("--warn-first", is_flag=True, help="Warn only the job's first process."),
    click.option("--output", "-o", metavar="FILE", type=_file_pattern, help="Write the output here, like out-%j.txt."),
    click.option(
        "--error", "-e", metavar="FILE", type=_file_pattern, help="Write errors here, instead of with the output."
    ),
    click.option("--append", is_flag=True, help="Add to those files, instead of emptying them first."),
    click.option(
        "--restart", is_flag=True, help="Continue elsewhere if the host is lost, or preemption kills the job."
    ),
    click.option(
        "--copy-in", metavar="PATH", multiple=True, help="Copy this file or folder into the job's /tmp first."
    ),
    click.option(
        "-n",
        "--tasks",
        "count",
        metavar="N",
        default=1,
        type=click.IntRange(1, limits.MAX_BATCH),
        help="Start N tasks.",
    ),
    click.option(
        "--tty/--no-tty", "-t/-T", default=None, help="Give the job a terminal, or keep it from getting yours."
    ),
    click.option(
        "--kill-signal", metavar="SIG", default="TERM", type=parse_signal, help="The first signal of `cancel`."
    ),
    click.option("--checkpoint-every", metavar="DURATION", type=_interval, help="The interval, like 30m."),
    click.option("--mpi", is_flag=True, help="Run the command under MPICH or Open MPI, with N ranks."),
    click.option("--pvm", is_flag=True, help="Run the command as the master of a PVM with N hosts."),
    click.option("--detach", "-d", is_flag=True, help="Print the job's id and return, as `submit` always does."),
    label_option,
    escape_option,
    click.argument("command", nargs=-1, required=True),
)


def job_options(function: F) -> F:
    """Give a command the options, which it gets as keyword arguments for `JobOptions`."""
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


class JobOptions(Record, frozen=True):
    """The values of the options that `run` and `submit` share."""

    command: tuple[str, ...]
    on: str | None
    home: str | None
    pin: bool
    name: str | None
    memory: int | None
    cpus: float
    gpus: int
    hosts: tuple[str, ...]
    time: float | None  # 0 means no limit, like None.
    warn_signal: int | None
    warn_before: float | None
    warn_first: bool
    output: bytes | None
    error: bytes | None
    append: bool
    restart: bool
    copy_in: tuple[str, ...]
    count: int
    tty: bool | None
    kill_signal: int
    checkpoint_every: float | None
    mpi: bool
    pvm: bool
    detach: bool
    label: bool
    escape: bytes

    def __post_init__(self) -> None:
        if self.name is not None:
            check_job_name(self.name)
        if self.command[0].startswith("-") or (self.tty and re.fullmatch(r"[0-9][0-9:-]*", self.command[0])):
            hint = (
                "-t gives the job a terminal. For a time limit, write --time." if self.tty else "Options go before --."
            )
            raise _usage(f"{self.command[0]} is no command. {hint}")
        if self.mpi and self.pvm:
            raise _usage("Choose one of --mpi and --pvm.")
        if self.tty and self.count > 1:
            raise _usage("Only a single task can have a terminal. Leave out --tty or -n.")
        if self.tty and self.files:
            raise _usage("A job with a terminal writes to that terminal. Leave out --tty, or --output and --error.")
        if self.append and not self.files:
            raise _usage("--append needs --output or --error.")
        if self.warn_signal and not self.time:
            raise _usage("--warn-signal needs a time limit. Give one with --time.")
        if (self.warn_before is not None or self.warn_first) and not self.warn_signal:
            raise _usage("--warn-before and --warn-first need --warn-signal.")
        if self.warn_before is not None and not 0 < self.warn_before < (self.time or 0):
            raise _usage("--warn-before must be more than 0, and less than the time limit.")

    @property
    def files(self) -> tuple[bytes, ...]:
        return tuple(filter(None, (self.output, self.error)))

    def request(self, copied: tuple[bytes, ...]) -> commands.Submit:
        """Return the request for the job, into whose pods the paths in `copied` will be copied."""
        launch = replace(build_launch(self.command, has_input=not self.detach), copies_in=bool(copied))
        for pattern in self.files:
            _refuse_private_file(launch.folder, pattern)
        if self.files:
            redirections = Redirections(self.output, self.error, append=self.append)
            launch = replace(launch, redirections=redirections, one_stream=False)
        if self._gets_terminal():
            modes = b"" if self.detach else keyboard.modes()
            launch = replace(launch, window=keyboard.window_size(), terminal_modes=modes)
        _warn_of_private_folders(launch, copied)
        request = commands.Submit(
            launch,
            name=self.name,
            on=self.on,
            pin=self.pin,
            memory_limit_bytes=self.memory,
            count=self.count,
            kill_signal=self.kill_signal,
            checkpoint_seconds=self.checkpoint_every,
            attached=not self.detach,
            cpus=self.cpus,
            gpus=self.gpus,
            hosts=parse_globs(self.hosts),
            restart=self.restart,
            home_host=self.home,
            time_limit=self._time_limit(),
        )
        return self._with_launcher(request) if self.mpi or self.pvm else request

    def _with_launcher(self, request: commands.Submit) -> commands.Submit:
        from sojourn.cli import launchers  # Most jobs need none, and commands must start quickly.

        launch, request = request.launch, replace(request, count=1, shown_command=request.launch.arguments)
        if self.mpi:
            return replace(request, launch=launchers.for_mpi(launch, self.count), rsh_slots=self.count)
        # The master's own pod is the first PVM host.
        launch = launchers.for_pvm(launch, self.count)
        return replace(request, launch=launch, rsh_slots=self.count - 1, is_rank=self.count > 1)

    def _gets_terminal(self) -> bool:
        if self.tty is not None:
            return self.tty
        needs_pipes = self.count > 1 or self.detach or self.label or self.mpi or self.pvm or self.files
        return not needs_pipes and all(map(os.isatty, (0, 1, 2)))

    def _time_limit(self) -> TimeLimit | None:
        if not self.time:
            return None
        before = self.warn_before or min(_WARNING_SECONDS, self.time / 2)
        return TimeLimit(self.time, self.warn_signal or 0, before, warns_first_only=self.warn_first)


def _usage(message: str) -> SojournError:
    return SojournError(message, ErrorKind.USAGE)


def build_launch(command: tuple[str, ...], has_input: bool) -> Launch:
    """Describe the command with this process's folder, environment and umask. The migrator adds the limits."""
    folder = workdir.folder()
    # Read the environment as the shell gave it, because Python adds LC_CTYPE to os.environ.
    with open("/proc/self/environ", "rb") as file:
        environment = tuple(entry for entry in file.read().split(b"\0") if entry)
    umask = current_umask()
    one_stream = has_input and not os.isatty(1) and os.path.sameopenfile(1, 2)
    arguments = tuple(map(os.fsencode, command))
    return Launch(arguments, environment, folder, umask, has_input=has_input, one_stream=one_stream)


def _refuse_private_file(folder: bytes, pattern: bytes) -> None:
    """Refuse an output file in a folder of which the job has its own instance, where its user would not look."""
    path = os.path.normpath(os.path.join(folder, pattern))
    if within(path, PRIVATE_FOLDERS) and not within(path, (folder,)):
        problem = f"The job has its own /tmp, so {os.fsdecode(path)} would not be on this host."
        raise _usage(f"{problem} Write to the working folder, or to your home folder.")


def _warn_of_private_folders(launch: Launch, visible: tuple[bytes, ...]) -> None:
    """Warn if an argument is in a folder of which the job has its own instance."""
    if within(launch.folder, PRIVATE_FOLDERS):
        visible += (launch.folder,)
    for argument in launch.arguments:
        path = argument if argument.startswith(b"/") else argument.partition(b"=")[2]
        if within(path, PRIVATE_FOLDERS) and not within(path, visible) and b" " not in path:
            say(f"sojourn: the job has its own /tmp, so {os.fsdecode(path)} is not this host's. See --copy-in.")
