"""What other pools do when an owner returns, and what two ideal pools would do.

Every doubt is settled in their favour. They know each job's length, decide at once, and pay nothing for a start, a
checkpoint or a restore.
"""

from heapq import heappop, heappush

from sojourn.simulator.owners.office import HostUse
from sojourn.simulator.owners.pool import Guest, Host, OwnedPool, Story
from sojourn.simulator.processor import Processor


class _Slots(OwnedPool):
    """Gives each job a core of its own, the job with the least work left first, on the host that opened first."""

    def __init__(self, story: Story) -> None:
        super().__init__(story)
        self.queue: list[tuple[float, int, Guest]] = []

    def submitted(self, guest: Guest) -> None:
        self.enqueue(guest)
        self.dispatch()

    def use_changed(self, host: Host) -> None:
        for guest in list(host.guests):
            self.set_running(guest, host.use is HostUse.OPEN)
            if host.use is not HostUse.OPEN:
                self.interrupted(guest)
        self.dispatch()

    def ended(self, guest: Guest) -> None:
        self.dispatch()

    def interrupted(self, guest: Guest) -> None:
        """React to the job having been stopped for its host's owner."""

    def enqueue(self, guest: Guest) -> None:
        self.put(guest, None)
        heappush(self.queue, (guest.left_seconds, guest.number, guest))

    def dispatch(self) -> None:
        open_hosts = (host for host in self.hosts if host.use is HostUse.OPEN) if self.queue else ()
        for host in sorted(open_hosts, key=lambda host: host.changed_at):
            while self.queue and len(host.guests) < host.cores:
                self.start_next(host)

    def start_next(self, host: Host) -> None:
        guest = heappop(self.queue)[2]
        self.put(guest, host)
        self.set_running(guest, True)


class Suspend(_Slots):
    """Leaves a job frozen on its host until the host opens again. The job also survives the host's sleep."""


class Kill(_Slots):
    """Kills a job, and starts it again from its beginning."""

    def interrupted(self, guest: Guest) -> None:
        lost_seconds = self.unsaved_seconds(guest.job.cpu_seconds - guest.left_seconds)
        guest.lost_seconds += lost_seconds
        guest.stopped_left_seconds += lost_seconds
        self.enqueue(guest)

    def unsaved_seconds(self, done_seconds: float) -> float:
        return done_seconds


class PeriodicCheckpoints(Kill):
    """Kills a job, and continues it from its last periodic checkpoint."""

    def unsaved_seconds(self, done_seconds: float) -> float:
        # A job that has just been restored must not lose its checkpoint to a rounding error.
        return max(0.0, (done_seconds + 1e-6) % self.story.checkpoint_seconds - 1e-6)


class EvenShare(OwnedPool):
    """Divides the open cores evenly among all jobs, by free moves. It needs no knowledge of the future."""

    def __init__(self, story: Story) -> None:
        super().__init__(story)
        cores = sum(host.cores for host in self.hosts)
        self._all = Host("all", cores, Processor(self.clock, cores, 1.0))

    def submitted(self, guest: Guest) -> None:
        self.put(guest, self._all)
        self.set_running(guest, self._all.cores > 0)

    def use_changed(self, host: Host) -> None:
        self._all.cores = sum(one.cores for one in self.hosts if one.use is HostUse.OPEN)
        self._all.processor.set_cores(max(1, self._all.cores))
        for guest in self._all.guests:
            self.set_running(guest, self._all.cores > 0)


class Clairvoyant(_Slots):
    """Always runs the jobs that have the least work left, on every open core.

    Its moves are free and take no time, so a job leaves at the very moment of its owner's return. Knowing that moment
    in advance could gain nothing more.
    """

    def interrupted(self, guest: Guest) -> None:
        self.enqueue(guest)

    def dispatch(self) -> None:
        super().dispatch()
        while self.queue:
            running = ((guest, host) for host in self.hosts if host.use is HostUse.OPEN for guest in host.guests)
            longest = max(running, key=lambda pair: pair[0].left_seconds, default=None)
            if longest is None or longest[0].left_seconds <= self.queue[0][0]:
                return
            self.enqueue(longest[0])
            self.start_next(longest[1])
