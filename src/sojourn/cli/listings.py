"""`sojourn ps`, `show`, `hosts`, `moves` and `status`."""

import gc
import shlex
import time
from contextlib import suppress

import click
import msgspec
from msgspec.structs import replace

from sojourn.cli.console import json_option, print_json, print_table
from sojourn.client.connection import Client
from sojourn.entry_point import say
from sojourn.errors import SojournError
from sojourn.messages import commands
from sojourn.model.dependants import home_wait_seconds, home_waits
from sojourn.model.moves import MoveInfo
from sojourn.model.task_events import TaskEvent
from sojourn.model.tasks import TaskInfo
from sojourn.text import format_duration, format_size, printable

_MAX_WARNINGS = 10


@click.command()
@click.option("--all", "-a", "ended", is_flag=True, help="Also list the tasks that have ended.")
@json_option
def ps(ended: bool, as_json: bool) -> None:
    """List tasks.

    \b
        sojourn ps --all
    """
    gc.disable()  # Decoding 10,000 rows would trigger the garbage collector again and again.
    listing = Client().call(commands.ListTasks(ended))
    if listing.caveat:
        say(f"sojourn: {listing.caveat}")
    if as_json:
        print_json(listing.tasks)
        return
    headings = "TASK", "NAME", "USER", "HOST", "STATE", "CPU", "MEMORY", "MOVES", "COMMAND"
    print_table(headings, [_task_row(task) for task in listing.tasks])
    for warning in [warning for task in listing.tasks if (warning := _warning(task))][:_MAX_WARNINGS]:
        say(f"sojourn: {warning}")


def _warning(task: TaskInfo) -> str | None:
    if task.is_held:
        return (
            f"{task.task} is held until its user says what to do with its files. `sojourn show {task.task}` says how."
        )
    if task.unsaved_since is None or task.is_inactive:
        return None
    age, every = (
        format_duration(one) for one in (max(1, time.time() - task.unsaved_since), task.checkpoint_seconds or 0)
    )
    problem = f"{task.task} has had no checkpoint for {age}, despite --checkpoint-every {every}."
    if task.checkpoints and task.checkpoints[-1].taken_at > task.unsaved_since:
        problem = f"{task.task} has had no checkpoint with a second copy for {age}."
    return f"{problem} `sojourn show {task.task}` says why."


def _task_row(task: TaskInfo) -> tuple[object, ...]:
    # An asterisk marks a live task that has reasons, which `sojourn show` prints.
    alarm = " HELD" if task.is_held else " UNSAVED" if task.unsaved_since and not task.is_inactive else ""
    state = _state(task) + ("*" if task.reasons and not task.ended else "") + alarm
    cpu, memory = f"{task.cpu:.0%}", format_size(task.memory_bytes)
    return task.task, task.name, task.user, task.host or None, state, cpu, memory, task.moves, _command(task)


@click.command()
@click.argument("job")
@json_option
def show(job: str, as_json: bool) -> None:
    """Describe a job, with its events in order.

    \b
        sojourn show solve
    """
    client = Client()
    tasks = client.call(commands.Find(job))
    histories: dict[str, tuple[MoveInfo, ...]] = {task.task: () for task in tasks}
    events: dict[str, tuple[TaskEvent, ...]] = {task.task: () for task in tasks}
    with suppress(SojournError):  # Without a balancer there is no history, but the rest is still worth showing.
        for task in (task for task in tasks if task.moves or task.reasons or len(tasks) == 1):
            histories[task.task] = client.call(commands.ListMoves(task.task))
        events |= client.call(commands.ListEvents(tasks[0].job if len(tasks) > 1 else tasks[0].task))
    if as_json:
        records = [
            {**msgspec.to_builtins(one), "history": histories[one.task], "events": events[one.task]} for one in tasks
        ]
        print_json({**records[0], "tasks": records})
        return
    for task in tasks:
        click.echo("" if task is tasks[0] else "\n", nl=False)
        _describe(task, histories[task.task], events[task.task])


def _describe(task: TaskInfo, history: tuple[MoveInfo, ...], events: tuple[TaskEvent, ...]) -> None:
    facts = [
        ("task", task.task),
        ("name", task.name),
        ("user", task.user),
        ("command", shlex.join(task.command)),
        ("state", _state(task) + (f" to {task.destination}, {task.step}" if task.destination else "")),
        ("host", task.host + (" (pinned)" if task.pinned else "") if task.host else None),
        ("home", _home(task)),
        ("hosts", ", ".join(task.hosts) or None),
        ("gpus", ", ".join(map(str, task.gpu_devices)) or None),
        ("address", task.address),
        ("started", _when(task.started_at)),
        ("ended", _when(task.ended_at) if task.ended_at else None),
        ("files", task.left_in),
        ("copy", f"{task.copy_host} also has its output and files" if task.copy_host else None),
        ("cpu time", format_duration(task.cpu_seconds)),
        ("memory", None if task.ended else format_size(task.memory_bytes)),
        *(("note", f"{reason.message} ({reason.code})") for reason in task.reasons),
        *(("saved", f"{_when(saved.taken_at)}  {saved.summary}") for saved in task.checkpoints),
        # The balancer of version 0.1.0 kept no events, but only moves.
        *(("move", f"{_when(move.started_at)}  {move.sentence}") for move in history if not events),
        *(("event", event_line(event)) for event in events),
    ]
    for label, value in facts:
        if value is not None:
            click.echo(f"{label:<10}{printable(value)}")


@click.command()
@json_option
def hosts(as_json: bool) -> None:
    """List hosts and their load.

    \b
        sojourn hosts --json | jq -r '.[] | select(.state == "up").host'
    """
    listing = Client().call(commands.ListHosts())
    for warning in filter(None, (listing.caveat, listing.config_warning)):
        say(f"sojourn: {warning}")
    if as_json:
        print_json(listing.hosts)
        return
    rows = [
        (
            host.host,
            host.state + (f" for {format_duration(host.silent_seconds)}" if host.silent_seconds else ""),
            *(None if figure is None else f"{figure:.2f}" for figure in (host.cpus, host.load, host.owner_load)),
            *(None if size is None else format_size(size) for size in (host.memory_bytes, host.memory_free_bytes)),
            f"{host.gpus_free}/{host.gpus}" if host.gpus else None,
            host.tasks,
        )
        for host in listing.hosts
    ]
    print_table(("HOST", "STATE", "CPUS", "LOAD", "OWNER", "MEMORY", "FREE", "GPUS", "TASKS"), rows)


@click.command()
@json_option
def moves(as_json: bool) -> None:
    """List moves, oldest first.

    \b
        sojourn moves --json | jq '.[].freeze_seconds'
    """
    history = Client().call(commands.ListMoves())
    if as_json:
        print_json(history)
        return
    rows = [
        (
            _when(move.started_at),
            move.task,
            move.origin,
            move.destination,
            move.outcome,
            *(None if took is None else format_duration(took) for took in (move.freeze_seconds, move.total_seconds)),
            format_size(move.bytes_sent),
            move.reasons[0].message if move.reasons else move.why,
        )
        for move in history
    ]
    print_table(("WHEN", "TASK", "FROM", "TO", "OUTCOME", "FREEZE", "TOTAL", "SENT", "WHY"), rows)


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show which balancer leads, and who is waiting for whom.

    \b
        sojourn status --json | jq .waits
    """
    found = (client := Client()).call(commands.GetStatus())
    if found.balancer is None:  # The balancer's host may be the very home that tasks wait for.
        with suppress(SojournError):
            found = replace(found, waits=(*found.waits, *home_waits(client.call(commands.ListTasks()).tasks)))
    if as_json:
        print_json(found)
        return
    if found.balancer is None:
        click.echo("No balancer answers, so this is only what this host knows.")
    else:
        standbys = f" Standbys: {', '.join(found.standbys)}." if found.standbys else ""
        click.echo(f"The balancer on {found.balancer} leads, in term {found.term}, with {found.store}.{standbys}")
    if not found.waits:
        click.echo("Nobody is kept waiting.")
        return
    rows = [(one.waiter, one.awaited, one.what, format_duration(one.seconds)) for one in found.waits]
    print_table(("WHO", "WAITS FOR", "WHAT", "FOR"), rows)


def event_line(event: TaskEvent) -> str:
    repeats = f" (the last of {event.count:,} in a row)" if event.count > 1 else ""
    return f"{_when(event.time)}  {event.message}{repeats}"


def _state(task: TaskInfo) -> str:
    return task.state if task.exit_code is None else f"{task.state} {task.exit_code}"


def _home(task: TaskInfo) -> str | None:
    if (seconds := home_wait_seconds(task)) is not None:
        return f"{task.home}, which is silent: the task has waited for {format_duration(seconds)}"
    if (traffic := task.home_traffic) and not task.is_inactive:
        amount = f"{traffic.requests:,} requests, {format_size(traffic.transferred_bytes)}"
        return f"{task.home} (from {task.host}: {amount}, {format_duration(traffic.busy_seconds)} of waiting)"
    return task.home


def _command(task: TaskInfo) -> str:
    text = shlex.join(task.command)
    return text if len(text) <= 60 else f"{text[:59]}…"


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))
