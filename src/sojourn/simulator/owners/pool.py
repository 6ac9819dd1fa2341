"""Simulated workstations that run jobs while their owners are away. Each subclass of the pool is one policy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import NamedTuple

from sojourn.model.record import Record
from sojourn.simulator.costs import Costs
from sojourn.simulator.owners.office import HOUR, Change, HostUse
from sojourn.simulator.processor import Clock, Processor, Thread
from sojourn.simulator.workload import Job
from sojourn.text import GIB

# Ranks for the clock. At one instant, threads end first, then owners and jobs come, and then the policy decides.
_EVENT_RANK, DECISION_RANK, _END_RANK = 1, 2, 3


class Workstation(NamedTuple):
    """Describes a host and its owner."""

    cores: int
    changes: Sequence[Change]


class Story(Record, frozen=True):
    """Holds all that happens in a simulation whatever the policy is."""

    workstations: Sequence[Workstation]
    jobs: Sequence[Job]  # of one task each, in order of submission
    end_seconds: float  # when the jobs that are left count as unfinished
    costs: Costs = Costs()
    task_bytes: int = GIB  # a task's memory, if its job does not give it
    checkpoint_seconds: float = 3 * HOUR  # the work between two periodic checkpoints


class Outcome(NamedTuple):
    """Says how one job fared."""

    cpu_seconds: float
    response_seconds: float  # from its submission to its end, or to the simulation's end
    is_finished: bool
    lost_seconds: float  # the CPU time that went to work that was thrown away, or to moves
    moves: int


@dataclass(eq=False, slots=True)
class Host:
    """Tracks one workstation's use and guests."""

    name: str
    cores: int
    processor: Processor
    use: HostUse = HostUse.OPEN
    changed_at: float = 0.0
    guests: list["Guest"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Guest:
    """Tracks one job's place and progress."""

    number: int
    job: Job
    host: Host | None = None
    thread: Thread | None = None  # set while the job runs
    stopped_left_seconds: float = 0.0  # the CPU time that the job still needed when it last stopped
    ended_at: float = inf
    lost_seconds: float = 0.0
    moves: int = 0

    @property
    def left_seconds(self) -> float:
        return self.host.processor.left_seconds(self.thread) if self.host and self.thread else self.stopped_left_seconds


class OwnedPool:
    """Runs one simulation. It tells its subclass when a job comes or ends, and when an owner comes or goes."""

    def __init__(self, story: Story) -> None:
        self.story, self.clock = story, Clock()
        self.hosts = [
            Host(f"h{number + 1}", one.cores, Processor(self.clock, one.cores, 1.0))
            for number, one in enumerate(story.workstations)
        ]
        self._guests = [Guest(n, job, stopped_left_seconds=job.cpu_seconds) for n, job in enumerate(story.jobs)]
        self._unfinished = len(self._guests)

    def run(self) -> list[Outcome]:
        for host, workstation in zip(self.hosts, self.story.workstations, strict=True):
            for change in workstation.changes:
                self.clock.at(change.at_seconds, partial(self._change, host, change.use), _EVENT_RANK)
        for guest in self._guests:
            self.clock.at(guest.job.submit_seconds, partial(self.submitted, guest), _EVENT_RANK)
        self.clock.at(self.story.end_seconds, self.clock.stop, _END_RANK)
        self.clock.run()
        return [self._outcome(guest) for guest in self._guests]

    def submitted(self, guest: Guest) -> None:
        raise NotImplementedError

    def use_changed(self, host: Host) -> None:
        raise NotImplementedError

    def ended(self, guest: Guest) -> None:
        """React to the job having ended and left its host."""

    def put(self, guest: Guest, host: Host | None) -> None:
        """Stop the job, and put it on another host or on none."""
        self.set_running(guest, False)
        if guest.host:
            guest.host.guests.remove(guest)
        if host:
            host.guests.append(guest)
        guest.host = host

    def set_running(self, guest: Guest, is_running: bool) -> None:
        if guest.host and is_running and not guest.thread:
            guest.thread = guest.host.processor.add(guest.left_seconds, partial(self._end, guest))
        elif guest.host and guest.thread and not is_running:
            guest.stopped_left_seconds = guest.left_seconds
            guest.host.processor.remove(guest.thread)
            guest.thread = None

    def _change(self, host: Host, use: HostUse) -> None:
        host.use, host.changed_at = use, self.clock.now
        self.use_changed(host)

    def _end(self, guest: Guest) -> None:
        guest.thread, guest.ended_at = None, self.clock.now
        self.put(guest, None)
        self.ended(guest)
        self._unfinished -= 1
        if not self._unfinished:
            self.clock.stop()

    def _outcome(self, guest: Guest) -> Outcome:
        seconds = min(guest.ended_at, self.story.end_seconds) - guest.job.submit_seconds
        return Outcome(guest.job.cpu_seconds, seconds, guest.ended_at < inf, guest.lost_seconds, guest.moves)
