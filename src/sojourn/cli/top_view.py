"""Draws the view of the pool for `sojourn top`. Every cell is a `Text`, so that no name is read as rich's markup."""

import time
from collections import Counter
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from sojourn.cli.top_chart import OWNER_COLOUR, TASKS_COLOUR, load_chart
from sojourn.feeds.client_state import ClientState
from sojourn.feeds.history import Loads
from sojourn.feeds.records import FeedDecision, FeedHost, FeedMove, FeedTask
from sojourn.model.hosts import HostState
from sojourn.model.moves import RESTORE_MODE
from sojourn.model.tasks import TaskState
from sojourn.text import format_duration, format_size, printable

Row = Sequence[Text | str | None]
_STYLES = {"unknown": "bold red", "lost": "bold red", "owned": OWNER_COLOUR, "closed": "magenta", "draining": "magenta"}
_STYLES |= {"rolled-back": "red", "refused": "red", "moving": "bold cyan", "exited": "dim"}
_MIN_HEIGHT_FOR_CHART = 24
_RECENT = 10  # The most moves, and the most decisions, that are shown.


def overview(
    state: ClientState, width: int, height: int | None, stale_seconds: int | None, loads: Loads | None = None
) -> RenderableType:
    """Return the whole view. If not all rows fit into `height`, show the most important ones and count the rest."""
    hosts, tasks = sorted(state.hosts.values(), key=lambda host: host.host), list(state.tasks.values())
    moves, decisions = list(reversed(state.moves)), list(reversed(state.decisions))
    counts = [len(hosts), len(tasks), min(len(moves), _RECENT), min(len(decisions), _RECENT)]
    chart = load_chart(loads, moves, width) if loads and (height is None or height >= _MIN_HEIGHT_FOR_CHART) else []
    shares = counts if height is None else _share_rows(counts, height - 9 - len(chart))
    for_hosts, for_tasks, for_moves, for_decisions = shares
    if for_hosts < len(hosts):
        hosts.sort(key=lambda host: (host.state is not HostState.UNKNOWN, -(host.load or 0) / (host.cpus or 1)))
    tasks.sort(key=lambda task: (task.state is TaskState.EXITED, -task.cpu if for_tasks < len(tasks) else 0, task.task))
    bar_width = max(10, min(40, width - 62))
    return Group(
        _headline(hosts, tasks, stale_seconds),
        *chart,
        *_table(
            (_counted("HOST", for_hosts, hosts), "STATE", "█ OWNER ▒ TASKS", "LOAD", "CPUS", "FREE", "TASKS", ""),
            [_host(host, bar_width) for host in hosts[:for_hosts]],
        ),
        *_table(
            (_counted("TASK", for_tasks, tasks), "NAME", "USER", "STATE", "CPU", "MEMORY", "PATH"),
            [_task(task) for task in tasks[:for_tasks]],
        ),
        *_table(("MOVED", "TASK", "ROUTE", "OUTCOME", "FREEZE", "PHASES"), [_move(one) for one in moves[:for_moves]]),
        *_table(("DECIDED", "WHY"), [_decision(one) for one in decisions[:for_decisions]]),
    )


def _share_rows(wanted: list[int], rows: int) -> list[int]:
    """Divide the screen's rows among the four tables in turn. Hosts and tasks get two turns for each of the others'."""
    given = [0] * len(wanted)
    while rows > 0 and given != wanted:
        for part in (0, 1, 0, 1, 2, 3):
            if rows > 0 and given[part] < wanted[part]:
                given[part], rows = given[part] + 1, rows - 1
    return given


def _counted(heading: str, shown: int, everything: Sequence[object]) -> str:
    return heading if shown >= len(everything) else f"{heading} {shown}/{len(everything)}"


def _headline(hosts: list[FeedHost], tasks: list[FeedTask], stale_seconds: int | None) -> Text:
    if stale_seconds is not None:
        text = Text(f"STALE: no word from the balancer for {format_duration(stale_seconds)}.", "bold reverse red")
    else:
        known = [host for host in hosts if host.state is not HostState.UNKNOWN]
        load, cpus = sum(host.load or 0 for host in known), sum(host.cpus or 0 for host in known)
        by_host, by_task = (
            ", ".join(f"{count} {state}" for state, count in Counter(one.state for one in rows).most_common()) or "none"
            for rows in (hosts, tasks)
        )
        text = Text(f"Load {load:.1f} on {cpus:g} cores. Hosts: {by_host}. Tasks: {by_task}.", "bold")
    text.no_wrap, text.overflow = True, "ellipsis"
    return text


def _table(headings: Sequence[str], rows: Sequence[Row]) -> tuple[RenderableType, ...]:
    """Return a blank line and a table, or nothing without rows. On a narrow screen, the last column shrinks."""
    table = Table(box=None, header_style="dim", pad_edge=False, expand=True, collapse_padding=True)
    for index, heading in enumerate(headings, 1):
        table.add_column(Text(heading), no_wrap=True, ratio=1 if index == len(headings) else None)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell or "-")) for cell in row))
    return (Text(), table) if rows else ()


def _state(word: str) -> Text:
    return Text(word, _STYLES.get(word, ""))


def _host(host: FeedHost, width: int) -> Row:
    if host.state is HostState.UNKNOWN or host.load is None or not host.cpus:
        silence = f"Silent for {format_duration(host.silent_seconds)}." if host.silent_seconds else "Not heard from."
        return host.host, _state(host.state), Text("?" * width, "dim"), None, None, None, str(host.tasks), silence
    owner, total = (round(width * load / max(host.cpus, host.load)) for load in (host.owner_load or 0, host.load))
    tasks, idle = total - owner, width - total
    bar = Text.assemble(("█" * owner, OWNER_COLOUR), ("▒" * tasks, TASKS_COLOUR), ("·" * idle, "dim"))
    load = Text(f"{host.load:.2f}", "bold red" if host.load > 1.1 * host.cpus else "")
    free = format_size(host.memory_free_bytes or 0)
    return host.host, _state(host.state), bar, load, f"{host.cpus:g}", free, str(host.tasks), host.cause or " "


def _task(task: FeedTask) -> Row:
    path = " > ".join((*task.path, *([f"{task.destination}?"] if task.destination else ())))
    name = task.name if len(task.name or "") <= 20 else f"{(task.name or '')[:19]}…"
    alarm = Text(" held" if task.held else " unsaved" if task.unsaved_since else "", "bold red")
    return (
        task.task,
        name,
        task.user,
        _state(task.state) + alarm,
        f"{task.cpu:.0%}",
        format_size(task.memory_bytes),
        path,
    )


def _move(move: FeedMove) -> Row:
    phases = Text(", ").join(
        Text(printable(f"{phase.name} {format_duration(phase.seconds)}"), "bold" if phase.frozen else "dim")
        for phase in move.phases
    )
    freeze = None if move.freeze_seconds is None else format_duration(move.freeze_seconds)
    origin = f"checkpoint {move.checkpoint or ''}".strip() if move.mode == RESTORE_MODE else move.source
    route = f"{origin} > {move.destination}"
    return _when(move.started_at), move.task, route, _state(move.outcome), freeze, ", ".join(move.reasons) or phases


def _decision(decision: FeedDecision) -> Row:
    return _when(decision.time), "Dry run: " * decision.dry_run + decision.sentence


def _when(moment: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(moment))
