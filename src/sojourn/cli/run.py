"""`sojourn run`, which submits a job and, unless it is detached, stays attached to it."""

import os
import signal
from contextlib import suppress

import click
from msgspec.structs import replace

from sojourn.cli import keyboard, launchers
from sojourn.cli.control import signal_job
from sojourn.cli.copy_in import CopyInItem, collect_items, send_items
from sojourn.cli.jobs import escape_option, label_option, run_and_exit
from sojourn.cli.options import parse_cores, parse_globs, parse_memory_limit
from sojourn.cli.session import Session, block_signals, exit_status_of
from sojourn.client import workdir
from sojourn.client.connection import Client
from sojourn.entry_point import say
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import commands
from sojourn.model import limits
from sojourn.model.selectors import check_job_name, parse_signal
from sojourn.model.signals import SignalAction
from sojourn.model.tasks import PRIVATE_FOLDERS, Launch, TaskInfo, within
from sojourn.text import parse_duration

_GRACE_SECONDS = 10.0  # How long the command waits beyond the daemons' own time-outs.


def _interval(text: str) -> float:
    if (seconds := parse_duration(text)) < limits.MIN_CHECKPOINT_SECONDS:
        raise ValueError(f"it must be at least {limits.MIN_CHECKPOINT_SECONDS:g}s.")
    return seconds


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--detach", "-d", is_flag=True, help="Print the job's id and return.")
@click.option("--on", metavar="HOST", help="Start on this host, instead of letting the balancer choose.")
@click.option("--home", metavar="HOST", help="Use the files of this host, instead of those of the host you are on.")
@click.option("--pin", is_flag=True, help="Keep the balancer from moving the job.")
@click.option("--name", metavar="NAME", help="A name that works wherever the id does.")
@click.option("--memory", metavar="SIZE", type=parse_memory_limit, help="Each task's reservation and limit, like 2GiB.")
@click.option(
    "--cpus", metavar="N", default="1", type=parse_cores, help="The cores that each task is expected to keep busy."
)
@click.option("--gpus", metavar="N", default=0, type=click.IntRange(0, limits.MAX_GPUS), help="GPUs for each task.")
@click.option("--hosts", metavar="GLOB", multiple=True, help="Use only these hosts, like 'lab-*,big-1'.")
@click.option("--restart", is_flag=True, help="Continue elsewhere if the host is lost, or preemption kills the job.")
@click.option("--copy-in", metavar="PATH", multiple=True, help="Copy this file or folder into the job's /tmp first.")
@click.option(
    "-n", "--tasks", "count", metavar="N", default=1, type=click.IntRange(1, limits.MAX_BATCH), help="Start N tasks."
)
@click.option(
    "--tty/--no-tty", "-t/-T", default=None, help="Give the job a terminal; by default, if you are using one."
)
@click.option("--kill-signal", metavar="SIG", default="TERM", type=parse_signal, help="The first signal of `cancel`.")
@click.option("--checkpoint-every", "interval", metavar="DURATION", type=_interval, help="The interval, like 30m.")
@click.option("--mpi", is_flag=True, help="Run the command under MPICH or Open MPI, with N ranks.")
@click.option("--pvm", is_flag=True, help="Run the command as the master of a PVM with N hosts.")
@label_option
@escape_option
@click.argument("command", nargs=-1, required=True)
def run(
    command: tuple[str, ...],
    detach: bool,
    on: str | None,
    home: str | None,
    pin: bool,
    name: str | None,
    memory: int | None,
    cpus: float,
    gpus: int,
    hosts: tuple[str, ...],
    restart: bool,
    copy_in: tuple[str, ...],
    count: int,
    tty: bool | None,
    kill_signal: int,
    interval: float | None,
    mpi: bool,
    pvm: bool,
    label: bool,
    escape: bytes,
) -> None:
    """Run a command as a job that can move.

    The command has your user, folder, environment, umask, limits and streams, and `run` exits with its status. It sees
    this host's files wherever it runs, but has its own /tmp, /var/tmp and /dev/shm. Inside a job, `run` adds tasks to
    that job.

    \b
        sojourn run -- xz -9 < data > data.xz
        sojourn run --detach --name solve -- ./solver input.dat
        sojourn run -n 8 --label -- ./sweep
        sojourn run --mpi -n 4 -- ./solver
    """
    if name is not None:
        check_job_name(name)
    if mpi and pvm:
        raise SojournError("Choose one of --mpi and --pvm.", ErrorKind.USAGE)
    if tty and count > 1:
        raise SojournError("Only a single task can have a terminal. Leave out --tty or -n.", ErrorKind.USAGE)
    items = collect_items(copy_in)
    signals = set() if detach else block_signals()
    launch = replace(build_launch(command, has_input=not detach), copies_in=bool(items))
    if tty or (tty is None and count == 1 and not (detach or label or mpi or pvm) and all(map(os.isatty, (0, 1, 2)))):
        launch = replace(launch, window=keyboard.window_size(), terminal_modes=b"" if detach else keyboard.modes())
    _warn_of_private_folders(launch, tuple(items))
    staged = bool(items) or count > 1 or mpi or pvm or restart
    request = commands.Submit(
        launch,
        name=name,
        on=on,
        pin=pin,
        memory_limit_bytes=memory,
        staged=staged,
        count=count,
        kill_signal=kill_signal,
        checkpoint_seconds=interval,
        attached=not detach,
        cpus=cpus,
        gpus=gpus,
        hosts=parse_globs(hosts),
        restart=restart,
        home_host=home,
    )
    if mpi or pvm:
        request = replace(request, count=1, shown_command=launch.arguments)
    if mpi:
        request = replace(request, launch=launchers.for_mpi(launch, count), rsh_slots=count)
    elif pvm:  # The master's own pod is the first PVM host.
        request = replace(request, launch=launchers.for_pvm(launch, count), rsh_slots=count - 1, is_rank=count > 1)
    tasks = tuple(task for task in start(request, items, signals) if not task.is_rsh_slot)
    joins = tasks[0].index > 0  # The tasks have joined the job in which this command runs.
    if detach:
        click.echo("\n".join(task.task for task in tasks) if joins else tasks[0].job)
    else:
        escape = b"" if joins else escape
        run_and_exit(Session(tasks, signals, fresh=True, whole_job=not joins, label=label, escape=escape))


def start(request: commands.Submit, items: dict[bytes, CopyInItem], signals: set[int]) -> tuple[TaskInfo, ...]:
    """Submit the tasks, copy in their files, let them begin, and return them.

    `signals` has the signals that `block_signals` returned, and is empty for a detached job.
    """
    client, seconds = Client(), request.seconds + _GRACE_SECONDS
    tasks = client.call(request, seconds)
    if queued := tasks[0].in_queue:
        say(f"sojourn: {tasks[0].job} waits for room. `sojourn why {tasks[0].task}` says for what.")
        if items:
            _await_pod(client, tasks[0], signals)
    if request.staged and (items or not queued):
        ids = tuple(task.task for task in tasks)
        try:
            send_items(client, ids, items)
        except (SojournError, OSError):
            with suppress(SojournError):  # If this fails too, the staged tasks expire by themselves.
                client.call(commands.BeginStaged(ids, withdraw=True), seconds)
            raise
        try:
            client.call_retrying(commands.BeginStaged(ids), say, _GRACE_SECONDS)
        except SojournError as error:
            if error.is_unanswered:
                raise SojournError(f"{error} Unless all of {tasks[0].job} has begun, none of it will go on.") from None
            raise
    return tasks


def _await_pod(client: Client, task: TaskInfo, signals: set[int]) -> None:
    """Wait until a queued task has a pod, and cancel the task if a fatal signal comes first.

    The files of --copy-in go straight to the pods, so the command has to stay until the pods exist.
    """
    fatal = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, fatal)
    while not client.call_retrying(commands.AwaitStart(task.task), say):
        if received := signal.sigtimedwait(fatal & signals if signals else fatal, 0.3):
            signal_job(client, task.job, SignalAction.CANCEL, received.si_signo, only=(task.task,))
            raise click.exceptions.Exit(128 + received.si_signo)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    if (tasks := client.call(commands.Find(task.task)))[0].ended:
        raise click.exceptions.Exit(exit_status_of(tasks))


def build_launch(command: tuple[str, ...], has_input: bool) -> Launch:
    """Describe the command with this process's folder, environment and umask. The migrator adds the limits."""
    folder = workdir.folder()
    # Read the environment as the shell gave it, because Python adds LC_CTYPE to os.environ.
    with open("/proc/self/environ", "rb") as file:
        environment = tuple(entry for entry in file.read().split(b"\0") if entry)
    umask = os.umask(0o077)
    one_stream = has_input and not os.isatty(1) and os.path.sameopenfile(1, 2)
    arguments = tuple(map(os.fsencode, command))
    return Launch(arguments, environment, folder, umask, has_input=has_input, one_stream=one_stream)


def _warn_of_private_folders(launch: Launch, visible: tuple[bytes, ...]) -> None:
    """Warn if an argument is in a folder of which the job has its own instance."""
    if within(launch.folder, PRIVATE_FOLDERS):
        visible += (launch.folder,)
    for argument in launch.arguments:
        path = argument if argument.startswith(b"/") else argument.partition(b"=")[2]
        if within(path, PRIVATE_FOLDERS) and not within(path, visible) and b" " not in path:
            say(f"sojourn: the job has its own /tmp, so {os.fsdecode(path)} is not this host's. See --copy-in.")
