"""One seed's story: a pool is set up, suffers for a while, and must then settle."""

import itertools
from collections import Counter

from msgspec.structs import replace

from sojourn.model.record import User
from sojourn.model.tasks import TaskInfo, TaskSpec, TaskState
from sojourn_migrator.lifecycle import task as lifecycle
from sojourn_migrator.tasks.record import TaskRecord
from tests.simulation import keeper
from tests.simulation.balancer import Balancer
from tests.simulation.judge import Judge, Violation, require
from tests.simulation.machines import Machine
from tests.simulation.migrator import Migrator
from tests.simulation.scheduler import Scheduler
from tests.simulation.users import Users

TROUBLED_SECONDS = 60
HEALING_SECONDS = 420  # The longest fault takes 60 s, and so may the removal of each pod of a forgotten host.
TASKS = ("a1.0", "a1.1", "b2.0", "c3.0")
USER = User(1000, 1000, (), "ada")


class World(Scheduler):
    def __init__(self, seed, log=None):
        super().__init__(seed)
        random = self.random
        self.seed, self._log, self.number = seed, log, itertools.count(1).__next__
        self.moves, self.seen, self.checkpoints = 0, Counter(), {}
        self.trouble, self.frailty = random.choice((0.005, 0.02, 0.05)), random.choice((0.05, 0.2, 0.5))
        self.sloth = random.choice((1, 1, 4))
        self.judge, self._users = Judge(self), Users(self)
        self.hosts = [f"h{number}" for number in range(1, random.randint(2, 4) + 1)]
        self.machines = {host: Machine(self, host, Migrator) for host in self.hosts}
        self.machines["balancer"] = Machine(self, "balancer", Balancer)
        self.specs = {task: TaskSpec(task, None, USER, (), "", 0.0) for task in TASKS}
        if random.random() < 0.5:
            for task, lease_seconds in zip(TASKS[2:], (5, random.choice((None, 5, 15))), strict=True):
                self.specs[task] = replace(self.specs[task], restart=True, lease_seconds=lease_seconds)
        for task, spec in self.specs.items():
            machine = self.machines[random.choice(self.hosts)]
            machine.disk["tasks"][task] = TaskRecord.of(lifecycle.State(spec, task, 1, lifecycle.Phase.RUNNING))
            self.machines["balancer"].disk["tasks"][task] = TaskInfo.of(spec, machine.name, TaskState.RUNNING, 1)
            keeper.Pod(machine, task, spec, 1).begin(afresh=True)
        for machine in self.machines.values():
            machine.start()

    def note(self, *words):
        if self._log:
            self._log(f"{self.now:8.3f} {' '.join(map(str, words))}")

    def play(self):
        try:
            self._suffer()
            self._heal()
        except Exception as error:
            replay = f"python -m {__package__} --seed {self.seed}"
            kind = Violation if isinstance(error, Violation) else RuntimeError
            raise kind(f"{error}. That was at {self.now:.3f} s; to replay it: {replay}") from error
        finally:
            for machine in self.machines.values():
                machine.daemon.die()
        return self

    def _suffer(self):
        for action, count in ((self._users.act, 240), (self._mishap, self.random.choice((2, 6, 12)))):
            for _ in range(count):
                self.after(self.random.uniform(0, TROUBLED_SECONDS), action)
        self.run(TROUBLED_SECONDS, self.judge.check)

    def _heal(self):
        self.trouble = 0
        self.note("the faults stop")
        for _ in range(HEALING_SECONDS // 3):
            self.run(3, self.judge.check)
            if not (amiss := self.judge.unsettled()):
                return
        require(False, "Nothing waits for ever", amiss)

    def _mishap(self):
        random = self.random
        machine, other = random.sample(list(self.machines.values()), 2)
        other = other if machine.name == "balancer" else random.choice((other, self.machines["balancer"]))
        seconds = random.choice((3, 15, 60)) * random.uniform(0.3, 1)
        match random.choice(("kill", "power cut", "stop", "cut", "cut one way", "isolate", "forget", "split")):
            case "kill" | "power cut" as how:
                machine.kill(power_cut=how == "power cut")
            case "forget" if machine.name != "balancer":
                self._forget(machine, is_off=random.random() < 0.7)
            case "split" if machine.name != "balancer":
                self._split(machine)
            case "stop":
                machine.stop(seconds)
                if seconds > keeper.PATIENCE_SECONDS:
                    self.after(keeper.PATIENCE_SECONDS, lambda: [pod.abandon() for pod in machine.pods.values()])
            case how:
                self.note(how, machine.name, other.name, f"for {seconds:.1f} s")
                for peer in self.machines.values() if how == "isolate" else [other]:
                    machine.deaf_until[peer.name] = self.now + seconds
                    if how != "cut one way":
                        peer.deaf_until[machine.name] = self.now + seconds

    def _split(self, first):
        """Two hosts lose the balancer, together or not, and still reach each other. Then one of them is forgotten."""
        balancer, random = self.machines["balancer"], self.random
        second = self.machines[random.choice([host for host in self.hosts if host != first.name])]

        def cut(machine):
            self.note("cut", machine.name, "balancer for 70 s")
            machine.deaf_until["balancer"] = balancer.deaf_until[machine.name] = self.now + 70

        def move_one():
            if first.daemon.alive and (held := sorted(first.daemon.tasks.held)):
                first.daemon.spawn(self._users.migrate_to(first.daemon, random.choice(held), second.name))

        early, late = random.sample((first, second), 2)
        cut(early)
        self.after(delay := random.choice((0, 15)), cut, late)
        self.after(delay + 2, move_one)
        self.after(delay + random.uniform(3, 10), self._forget, random.choice((first, second)), True)

    def _forget(self, machine, is_off):
        """The administrator has a silent host forgotten, and may be wrong to think that it is off."""

        def forget():
            if (balancer := self.machines["balancer"].daemon).alive:
                balancer.spawn(balancer.forget(machine.name))

        if is_off:
            machine.kill(power_cut=True, seconds=40)
        else:
            self.note("isolate", machine.name, "for 40 s")
            for peer in self.machines.values():
                machine.deaf_until[peer.name] = peer.deaf_until[machine.name] = self.now + 40
        self.after(self.random.uniform(5, 20), forget)
