"""The demo's output."""

import sys
import time

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from sojourn.model.hosts import HostInfo
from sojourn.model.moves import MoveOutcome
from sojourn.model.tasks import TaskInfo, TaskState
from sojourn.text import format_duration, format_size
from sojourn_testbed.demo.workload_run import ClusterState

_CELLS_PER_LOAD, _BAR_CELLS = 3, 21


class View:
    """Shows the demo as a live chart on a terminal, and as plain lines anywhere else."""

    def __init__(self) -> None:
        # Unless told otherwise, rich treats a pipe as a terminal when FORCE_COLOR is set.
        self.console = Console(highlight=False, markup=False, force_terminal=sys.stdout.isatty())
        self._live = Live(console=self.console, auto_refresh=False, transient=True)
        self._began = time.monotonic()
        self._announced: set[str] = set()
        self._placement = ""

    def __enter__(self) -> "View":
        self._began = time.monotonic()
        if self.console.is_interactive:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def say(self, text: str, style: str = "") -> None:
        self.console.print(text, style=style, soft_wrap=True)

    def event(self, text: str, style: str = "") -> None:
        self.say(f"{time.monotonic() - self._began:5.1f} s  {text}", style)

    def show(self, state: ClusterState, baseline: ClusterState) -> None:
        self._announce_events(state)
        if self.console.is_interactive:
            self._live.update(self._render(state, baseline), refresh=True)
            return
        placement = str([len(state.live_on(host.host)) for host in state.hosts])
        if placement != self._placement and not state.all_ended:
            self._placement = placement
            self.event(" | ".join(_describe_host(host, state.live_on(host.host)) for host in state.hosts))

    def _announce_events(self, state: ClusterState) -> None:
        names = {task.task: task.name for task in state.tasks}
        for move in sorted(state.moves, key=lambda move: move.started_at):
            if move.move in self._announced or move.outcome == MoveOutcome.UNKNOWN:
                continue
            self._announced.add(move.move)
            name = names.get(move.task) or move.task
            if move.outcome == MoveOutcome.MOVED and move.freeze_seconds is not None:
                cost = f"{format_size(move.bytes_sent)}, with a freeze of {format_duration(move.freeze_seconds)}"
                self.event(f"{name} moved from {move.source} to {move.destination}: {cost}.", "cyan")
            else:
                self.event(move.sentence.replace(move.task, name), "yellow")
        for task in state.tasks:
            if task.ended and task.task not in self._announced:
                self._announced.add(task.task)
                self.event(f"{task.name} {'finished' if task.exit_code == 0 else 'failed'} on {task.host}.")

    def _render(self, state: ClusterState, baseline: ClusterState) -> Group:
        table = Table(box=None, pad_edge=False, header_style="dim")
        table.add_column("host")
        table.add_column(Text.assemble("load: ", ("█", "green"), " tasks ", ("▒", "red"), " owner"), width=_BAR_CELLS)
        table.add_column("", justify="right")
        table.add_column("tasks")
        for host in state.hosts:
            owner, load = host.owner_load or 0.0, host.load or 0.0
            owner_cells, task_cells = round(owner * _CELLS_PER_LOAD), round((load - owner) * _CELLS_PER_LOAD)
            bar = Text.assemble(("▒" * owner_cells, "red"), ("█" * task_cells, "green"))
            bar.truncate(_BAR_CELLS)
            table.add_row(host.host, bar, f"{load:.1f}", Text(" ").join(map(_label, state.live_on(host.host))))
        done, elapsed = sum(task.ended for task in baseline.tasks), time.monotonic() - self._began
        footer = f"{elapsed:.0f} s. Without balancing, {done} of {len(baseline.tasks)} programs have finished."
        return Group(*(() if state.all_ended else ("", table)), "", Text(footer, "dim"))


def _label(task: TaskInfo) -> Text:
    if task.state == TaskState.MOVING:
        return Text(f"{task.name}→{task.destination or ''}", "bold cyan")
    return Text(task.name or task.task)


def _describe_host(host: HostInfo, tasks: list[TaskInfo]) -> str:
    owner = f" (owner {host.owner_load:.1f})" if (host.owner_load or 0) >= 0.1 else ""
    return f"{host.host}: {len(tasks)} running, load {host.load or 0:.1f}{owner}"
