"""What outlasts a daemon: its machine's disk, clocks and pods, and the network between machines."""

from collections import defaultdict

from sojourn.errors import ErrorKind, SojournError
from tests.simulation.scheduler import Crash, Daemon, Flag, Wait

MOST_DRIFT = 0.002  # NTP gives up at a quarter of this


class Machine:
    def __init__(self, world, name, program):
        self.world, self.name, self._program = world, name, program
        self.disk, self.pods, self.daemon = defaultdict(dict), {}, None
        self.off_until, self.deaf_until = 0.0, {}  # by sender
        self.contact = None  # The last contact with the balancer is kept in /run, so a power cut loses it.
        random = world.random
        self.removal_seconds = random.choice((0.05, 0.05, 0.05, 2, 60))  # of a pod, whose /tmp may be large
        self._rate = 1 + random.uniform(-MOST_DRIFT, MOST_DRIFT)
        self._wall_offset = 1e9 + random.choice((0.1, 60, 86400)) * random.uniform(-1, 1)
        self._booted_at = -random.uniform(0, 1e6)

    def monotonic(self):
        return (self.world.now - self._booted_at) * self._rate

    def wall_time(self):
        return self.world.now * self._rate + self._wall_offset

    def start(self):
        if not (self.daemon and self.daemon.alive) and self.world.now >= self.off_until:
            self.world.note(self.name, "starts its daemon")
            self.daemon = self._program(self)

    def kill(self, power_cut, seconds=None):
        world = self.world
        world.note(self.name, "loses power" if power_cut else "loses its daemon")
        self.daemon.die()
        for pod in list(self.pods.values()):
            pod.perish() if power_cut else pod.abandon()
        if power_cut:
            self._booted_at, self.contact = world.now, None
        self.off_until = max(self.off_until, world.now + (seconds or 0))
        world.after(seconds or world.random.choice((0.3, 2, 8, 40)) * world.random.random(), self.start)

    def stop(self, seconds):
        self.world.note(self.name, f"has its daemon stopped for {seconds:.1f} s")
        self.daemon.stopped_until = max(self.daemon.stopped_until, self.world.now + seconds)


class Program(Daemon):
    """A daemon on a machine."""

    def __init__(self, machine):
        super().__init__(machine.world)
        self.machine, self.world, self.name = machine, machine.world, machine.name

    def crashed(self):
        self.machine.kill(power_cut=self.world.random.random() < 0.15)

    def crash_point(self, *place):
        """A place at which it may crash."""
        if self.world.unlucky(self.world.frailty):
            self.world.note(self.name, "crashes", *place)
            self.world.seen["crash", *place] += 1
            raise Crash

    def sleep(self, usual_seconds, worst_seconds, until=None):
        return Wait(self.world.lag(usual_seconds, worst_seconds), until)

    async def ask(self, name, seconds, kind, *arguments):
        """As on the wire, a request is void after its deadline or its receiver's restart. Else anything goes."""
        world, there, reply = self.world, self.world.machines[name], Flag()
        peer, expires = there.daemon, world.now + seconds

        async def answer():
            if world.now <= expires and not peer.forgot(self.name):
                try:
                    result = await getattr(peer, kind)(*arguments)
                except SojournError as error:
                    result = error
                _send(there, self.machine, reply.set, result)

        if self.forgot(name) and kind != "end_all_pods":
            await Wait(0.1)
            raise SojournError(f"{name} is forgotten.", ErrorKind.UNREACHABLE)
        _send(self.machine, there, lambda: peer.alive and peer.spawn(answer()))
        if not await Wait(seconds, reply):
            raise SojournError(f"{name} does not answer.", ErrorKind.UNANSWERED)
        if isinstance(reply.value, SojournError):
            raise SojournError(str(reply.value), reply.value.kind)
        return reply.value


def _send(sender, receiver, action, *arguments):
    world = sender.world
    if receiver.deaf_until.get(sender.name, 0) <= world.now and not world.unlucky(0.5):
        for _ in range(1 + world.unlucky()):
            world.after(world.lag(0.01, 4), action, *arguments)
