"""Keeps a task's figures: its run time, CPU time and peak memory, and how far its time limit has got."""

import asyncio
import time

from msgspec.structs import replace

from sojourn.background import spawn, wait_event
from sojourn.model.tasks import TaskSpec
from sojourn.system.cgroups import Cgroup
from sojourn_migrator.keeper.freezer import Holds
from sojourn_migrator.keeper.peak_memory import PeakMemory
from sojourn_migrator.keeper.rest import Rest
from sojourn_migrator.messages.run_figures import RunFigures


def estimated_figures(spec: TaskSpec) -> RunFigures:
    """Return the figures of a task that arrives from a keeper of version 0.1.0, which has measured none."""
    return RunFigures(spec.started_at, max(0.0, time.time() - spec.started_at))


class RunMeter:
    """Adds what the task uses on this host to the figures that it has brought along."""

    def __init__(self, cgroup: Cgroup, holds: Holds) -> None:
        self._holds, self.peak, self.rest = holds, PeakMemory(cgroup), Rest()
        self._figures = RunFigures()
        self._clock_at_begin: float | None = None  # This is set only while the task lives on this host.
        self._has_news = asyncio.Event()

    def inherit(self, figures: RunFigures) -> None:
        self._figures, self.peak.bytes = figures, figures.peak_memory_bytes

    def begin(self) -> None:
        self._clock_at_begin = self._holds.clock()
        self.update(began_at=self._figures.began_at or time.time())
        spawn(self.peak.run(self.rest))

    def stop(self) -> None:
        self._figures, self._clock_at_begin = replace(self._figures, run_seconds=self.run_seconds), None

    @property
    def run_seconds(self) -> float:
        here = 0.0 if self._clock_at_begin is None else self._holds.clock() - self._clock_at_begin
        return self._figures.run_seconds + here

    @property
    def warned_seconds(self) -> float | None:
        return self._figures.warned_seconds

    @property
    def timed_out(self) -> bool:
        return self._figures.timed_out

    def update(self, **changes: object) -> None:
        """Change some of the figures, or none, and have the migrator told of all of them at once."""
        self._figures = replace(self._figures, **changes)
        self._has_news.set()

    async def await_news(self, within_seconds: float) -> None:
        await wait_event(self._has_news, within_seconds)
        self._has_news.clear()

    def figures(self, cpu_seconds: float) -> RunFigures:
        figures = replace(self._figures, run_seconds=round(self.run_seconds, 3), peak_memory_bytes=self.peak.bytes)
        return replace(figures, cpu_seconds=round(cpu_seconds, 3))
