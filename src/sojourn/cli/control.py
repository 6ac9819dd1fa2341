"""`sojourn signal`, `suspend`, `resume`, `vacate` and `cancel`."""

import os
import signal as signals
import time

import click

from sojourn.client.connection import TASK_SECONDS, Client
from sojourn.entry_point import say
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import commands, task_requests
from sojourn.model.reasons import ReasonCode
from sojourn.model.selectors import parse_signal
from sojourn.model.signals import MEMORY_HOLD, OWNER_HOLD, SignalAction, SignalRequest
from sojourn.model.tasks import TaskInfo

_MOVE_WAIT_SECONDS = 600.0
_OUTAGE_SECONDS = 5.0
_CANCEL_WAIT_SECONDS = 3.0
_NOUNS = {
    SignalAction.SIGNAL: "signal",
    SignalAction.SUSPEND: "suspension",
    SignalAction.RESUME: "resumption",
    SignalAction.CANCEL: "cancellation",
}


def signal_job(
    client: Client,
    job: str,
    action: SignalAction,
    number: int = 0,
    first_only: bool | None = None,
    only: tuple[str, ...] = (),
) -> bool:
    """Send a signal request to a job, or to its tasks in `only`, and return whether any task had a process.

    This waits until every task has accepted the request, which a moving task may do only once it has arrived.
    """
    request = commands.SignalJob(job, SignalRequest(int.from_bytes(os.urandom(7)), action, number, first_only), only)
    deadline, noun = time.monotonic() + _MOVE_WAIT_SECONDS, _NOUNS[action]
    while (delivery := client.call_retrying(request, say, _OUTAGE_SECONDS)).waiting and time.monotonic() < deadline:
        time.sleep(0.05)
    if hosts := ", ".join(delivery.silent_hosts):
        outcome = f"gets the {noun} when its host returns" if delivery.kept else "has missed it, with the balancer down"
        if delivery.unstored:
            outcome += ", unless the balancer restarts first: it cannot write to its store, as `sojourn status` shows"
        raise SojournError(f"No answer comes from {hosts}. Any task of {job} there {outcome}.", ErrorKind.UNKNOWN)
    if delivery.waiting:
        raise SojournError(f"A task of {job} is still moving, and gets the {noun} after that.", ErrorKind.UNKNOWN)
    return not delivery.all_inactive


def _send(reference: str, action: SignalAction, number: int = 0, first_only: bool | None = None) -> list[TaskInfo]:
    """Send a signal request to the task or job that the user named, and return its tasks that had not ended."""
    client = Client()
    tasks = client.call(commands.Find(reference))
    live = [task for task in tasks if not task.ended]
    if not live and action is SignalAction.CANCEL:
        say(f"{reference} had already ended.")
    elif not live or (action is not SignalAction.CANCEL and all(task.is_inactive for task in live)):
        state = "is checkpointed; `sojourn restore` it first" if live else "has ended"
        if any(task.in_queue or task.displaced for task in live):
            state = "waits for room, and has no process; `sojourn why` says more"
        raise SojournError(f"{reference} {state}.", ErrorKind.REFUSED)
    else:
        signal_job(client, tasks[0].job, action, number, first_only, (reference,) if reference == tasks[0].task else ())
    return live


# Unknown options are passed through, so that `-HUP` and `-9` are arguments, as they are for kill(1).
@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.option("--first/--all", "first_only", default=None, help="Signal each task's first process, or all processes.")
@click.argument("number", metavar="SIG", type=parse_signal)
@click.argument("job")
def signal(number: int, job: str, first_only: bool | None) -> None:
    """Send a signal to every process of a job, once. SIG is like HUP, SIGHUP, hup or 1.

    \b
        sojourn signal USR1 solve
    """
    _send(job, SignalAction.SIGNAL, number, first_only)


@click.command()
@click.argument("job")
def suspend(job: str) -> None:
    """Freeze a job. Its processes get no signal, and cannot prevent it.

    \b
        sojourn suspend solve
    """
    _send(job, SignalAction.SUSPEND)


@click.command()
@click.argument("job")
def resume(job: str) -> None:
    """Let a suspended or vacated job continue.

    \b
        sojourn resume solve
    """
    client, was_vacated = Client(), False
    tasks = client.call(commands.Find(job))
    try:
        was_vacated = client.call(commands.Vacate(job, undo=True), TASK_SECONDS)
    except SojournError as error:
        if not error.is_unanswered:  # If the balancer is down, a suspension can still be lifted.
            raise
    if not (was_vacated and all(task.is_inactive for task in tasks)):
        _send(job, SignalAction.RESUME)
    if held := [task for task in client.call(commands.Find(job)) if OWNER_HOLD in task.holds]:
        say(f"{held[0].task} stays suspended for as long as {held[0].host} is owned or closed.")
    elif held := [task for task in tasks if MEMORY_HOLD in task.holds]:
        say(f"{held[0].task} stays suspended for as long as {held[0].host} is short of memory.")


@click.command()
@click.option("--no-wait", is_flag=True, help="Do not wait for the job to leave.")
@click.argument("job")
def vacate(job: str, no_wait: bool) -> None:
    """Evict a job from its hosts until `resume`.

    Each task is moved if possible, or else checkpointed. Failing both, it gets its kill signal, and SIGKILL once the
    vacate time is over.

    \b
        sojourn vacate solve
    """
    client = Client()
    if not (tasks := [task for task in client.call(commands.Find(job)) if not task.ended]):
        raise SojournError(f"{job} has ended.", ErrorKind.REFUSED)
    client.call(commands.Vacate(job), TASK_SECONDS)
    for task in () if no_wait else tasks:
        click.echo(f"{task.task} {_await_leaving(client, task)}.")


def _await_leaving(client: Client, task: TaskInfo) -> str:
    """Wait for a vacated task to leave its host, and return the end of a sentence that says how it left."""
    deadline = time.monotonic() + _MOVE_WAIT_SECONDS
    while time.monotonic() < deadline:
        (latest,) = client.call_retrying(commands.Find(task.task), say, _OUTAGE_SECONDS)
        if latest.is_inactive:
            return f"is {latest.state}" + ("" if latest.ended else ", until `sojourn resume`")
        if latest.host != task.host:
            return f"has moved to {latest.host}, and stays off {task.host} until `sojourn resume`"
        if any(reason.code == ReasonCode.VACATED for reason in latest.reasons):
            return "cannot leave alive. It has had its kill signal, and is killed when jobs.vacate_time is over"
        if stalled := client.call_retrying(commands.Explain(task.host), say, _OUTAGE_SECONDS).stalled:
            raise SojournError(f"{task.task} is still on {task.host}. {stalled}", ErrorKind.UNKNOWN)
        time.sleep(0.2)
    raise SojournError(f"{task.task} is still on {task.host}. `sojourn why` says more.", ErrorKind.UNKNOWN)


@click.command()
@click.option("--now", is_flag=True, help="Send SIGKILL at once.")
@click.argument("job")
def cancel(job: str, now: bool) -> None:
    """End a job. It gets its kill signal now, and SIGKILL once the vacate time is over.

    \b
        sojourn cancel --now solve
    """
    tasks, client = _send(job, SignalAction.CANCEL, signals.SIGKILL if now else 0), Client()
    deadline = time.monotonic() + _CANCEL_WAIT_SECONDS
    for task in tasks:
        while not client.call(task_requests.WaitForTask(task.task), TASK_SECONDS).ended:
            if time.monotonic() > deadline:
                say(f"{job} has been told to end, and will be killed when jobs.vacate_time is over.")
                return
