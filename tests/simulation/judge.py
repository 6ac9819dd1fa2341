"""Holds the pool to its promises. It goes by what the tasks themselves did, and not by what the daemons say.

A task counts in a shared file. Each copy remembers the last number that it wrote, so one that runs beside another, or
from a stale image, finds the file other than it left it.
"""

from dataclasses import dataclass, field

from sojourn.model.reasons import ReasonCode
from sojourn.model.signals import SUSPEND_HOLD, SignalAction
from sojourn.model.tasks import TaskState
from sojourn.protocol import destination
from sojourn.protocol.signals import DOUBT_HOLD
from sojourn_migrator.lifecycle import task as lifecycle


class Violation(AssertionError):
    pass


@dataclass
class Life:
    """One run of a task, from its start or a restore until it ends or stops."""

    pod: object  # the last that it began in
    count: int
    exit_code: int | None = None
    # A host took the right to run and lost power, and cannot prove that its copy never ran. Or it was given up.
    doomed: bool = False
    owed: dict = field(default_factory=dict)  # signal requests, by token
    last_word: object = None  # suspend or resume
    told_directly_in: object = None


def require(holds, promise, *details):
    if not holds:
        raise Violation(f"{promise}: {' '.join(map(str, details))}")


class Judge:
    def __init__(self, world):
        self._world, self.lives, self._copies = world, {}, []
        self._asked_to_make_room = set()
        self._forgotten, self._written_off = {}, set()  # Hosts with the pods that they had, and all such pods.

    # What the pods and the users tell it.

    def began(self, pod, afresh):
        self._world.note(pod.machine.name, "lets", pod.name, "begin at epoch", pod.epoch)
        if life := self.lives.get(pod.task):
            # A restore that only a forgotten host knew of does not use an epoch up.
            rises = pod.epoch > life.pod.epoch or life.pod in self._written_off
            require(rises, "The epoch rises when a task changes hands", pod.name)
            require(afresh or pod.count == life.count, "One copy runs", pod.name, "begins from a stale image")
            require(not (afresh and self._can_run(life.pod)), "One copy runs", pod.name, "joins", life.pod.name)
        if afresh:
            life = self.lives[pod.task] = Life(pod, 0)
        # A move that the balancer never heard of can end after its source is forgotten. That copy is ended later.
        if pod.machine.name in self._forgotten or (not afresh and life.pod in self._written_off and life.doomed):
            self._written_off.add(pod)
        life.pod, life.doomed = pod, False
        life.count = pod.count = 10**9 * self._world.number()
        self._copies.append(pod)

    def forgotten(self, host):
        """If the host is only cut off, its copies run on until they are ended. The administrator answers for that."""
        self._forgotten[host] = list(self._world.machines[host].pods.values())
        self._written_off.update(self._forgotten[host])

    def rejoined(self, host):
        alive = [pod.name for pod in self._forgotten.pop(host, ()) if pod.alive]
        require(not alive, "A forgotten host ends its pods", host, "joins again with", *alive)

    def given_up(self, task, reason):
        for pod in self._copies if reason.code is ReasonCode.LEASE_LAPSED else ():
            require(
                not (pod.task == task.task and pod.alive and pod.has_lease), "A lease is honoured", pod.name, "has one"
            )
        life, machines = self.lives[task.task], self._world.machines
        if reason.code is ReasonCode.HOST_FORGOTTEN and self._can_run(life.pod):
            registry, host = machines["balancer"].daemon.registry, life.pod.machine.name
            is_known = host in registry.reserved_on(task.task) and task.destination == host
            is_hidden = not registry.answers(host, machines["balancer"].monotonic())
            is_spared = task.task in registry.in_doubt() or not (is_known or is_hidden)
            require(is_spared, "Forgetting spares other hosts", life.pod.name)
        life.doomed = True
        if reason.code is ReasonCode.HOST_FORGOTTEN:  # The balancer keeps no signals for a task that it counts as lost.
            life.owed.clear()

    def kept(self, pod, epoch):
        """A copy in doubt stands for the task from now on, as a checkpoint would."""
        if pod.epoch < epoch:
            pod.epoch, pod.count = epoch, 10**9 * self._world.number()
            self.lives[pod.task] = Life(pod, pod.count, doomed=True)  # the destination's word may yet come, and end it

    def exited(self, pod, code):
        self._world.note(pod.name, "exits with", code)
        if (life := self.lives[pod.task]).pod is pod:
            life.exit_code = code

    def ended(self, task):
        if task.state.phase in lifecycle.QUEUED and task.pod and task.pod.exit_code is not None:
            self.lives[task.id].exit_code = None
            require(
                task.id in self._asked_to_make_room, "A task runs once", task.pod.name, "exited, and is queued again"
            )

    def asked_to_make_room(self, task):
        self._asked_to_make_room.add(task)

    def perished(self, pod):
        incoming = pod.machine.disk["arrivals"].values()
        accepted = any(name == pod.name and state.phase is destination.Phase.ACCEPTED for _, name, state in incoming)
        if accepted and not pod.begun:
            self.lives[pod.task].doomed = True

    def destroyed(self, pod):
        life = self.lives[pod.task]
        may_end = life.pod is not pod or not self._can_run(pod)
        require(may_end, "A task ends only with its host", pod.name)

    def promised(self, task, request):
        life = self.lives[task]
        if self._can_run(life.pod) and request.token not in life.owed:
            life.owed[request.token] = request

    def hears(self, pod, request):
        self._world.note(pod.name, "hears", request.action, request.token)
        self._world.seen["request", request.action, "direct" if request.stored_at is None else "kept"] += 1
        require(request.token not in pod.heard, "A signal comes once", pod.name, "has had", request.token)
        if self._is_replaced(pod) or (pod.leased and self.lives[pod.task].pod is not pod):  # It does not know yet.
            return
        require(self.lives[pod.task].pod is pod, "A signal reaches the task", pod.name, "has been left behind")
        if request.action in (SignalAction.SUSPEND, SignalAction.RESUME):
            life = self.lives[pod.task]
            if life.last_word and life.last_word.token > request.token:
                # When a keeper was told directly does not travel with the task.
                require(life.told_directly_in not in (None, pod), "The later word wins", pod.name, request.token)
            life.last_word = request
            life.told_directly_in = pod if request.stored_at is None else life.told_directly_in
        elif request.action is SignalAction.CANCEL:
            self.lives[pod.task].last_word = None

    # After every step.

    def check(self):
        for pod in self._copies:
            if not pod.alive:
                self._copies = [pod for pod in self._copies if pod.alive]
            elif not pod.holds and pod.has_lease and not self._is_replaced(pod):
                life = self.lives[pod.task]
                if pod.count != life.count or life.pod is not pod:
                    raise Violation(f"One copy runs: {pod.name} runs, though {life.pod.name} has")
                if (record := pod.machine.disk["tasks"].get(pod.name)) and record.stopped:
                    raise Violation(f"A stopped task stays so: {pod.name} runs")
                if life.last_word and life.last_word.action is SignalAction.SUSPEND:
                    raise Violation(f"A suspended task stays so: {pod.name} runs")
                life.count = pod.count = pod.count + 1
        if (balancer := self._world.machines["balancer"].daemon).alive:
            for task, known in balancer.registry.tasks.items():
                if known.is_inactive and task not in balancer.registry.claims and self._can_run(self.lives[task].pod):
                    raise Violation(f"Silence is not death: {task} is {known.state}, and can still run")

    def _is_replaced(self, pod):
        return pod in self._written_off and self.lives[pod.task].pod is not pod

    def _can_run(self, pod):
        record = pod.machine.disk["tasks"].get(pod.name)
        return (
            pod.alive
            and not (record and record.stopped)
            and not self.lives[pod.task].doomed
            and pod not in self._written_off
        )

    # Once the faults have stopped.

    def unsettled(self):
        """The first thing that is not as it must be in the end."""
        machines = self._world.machines
        for machine in machines.values():
            if not machine.daemon.alive:
                return f"{machine.name} is down"
        balancer = machines["balancer"].daemon
        if balancer.registry.waiting or balancer.restarts.busy:
            return f"{sorted(balancer.registry.waiting | balancer.restarts.busy)} wait to go on"
        if balancer.gone:
            return f"{sorted(balancer.gone)} cannot join again"
        if balancer.due or balancer.registry.claims:
            return f"the balancer keeps {balancer.due or dict(balancer.registry.claims)}"
        for machine in map(machines.get, self._world.hosts):
            daemon, disk = machine.daemon, machine.disk
            left = [*daemon.outgoing, *daemon.incoming, *disk["departures"], *disk["arrivals"], *disk["outcomes"]]
            held = {task.state.pod for task in daemon.tasks.held.values()}
            left += [pod for pod in (*disk["tasks"], *machine.pods) if pod not in held]
            for task in daemon.tasks.held.values():
                if not task.idle.is_set or (
                    not task.state.is_inactive and (task.state.phase is not lifecycle.Phase.RUNNING)
                ):
                    left.append(task.id)
            if left:
                return f"{machine.name} is left with {left}"
        faults = (self._amiss(life, balancer.registry.tasks[task]) for task, life in self.lives.items())
        return next(filter(None, faults), None)

    def _amiss(self, life, known):
        pod = life.pod
        if others := [
            other.name for other in self._copies if other.alive and other.task == pod.task and other is not pod
        ]:
            return f"{others} still exist beside {pod.name}"
        if not pod.alive:
            if not known.is_inactive:
                return f"{pod.name} has gone, and is shown as {known.state}"
            # A task that made room waits in the queue, where a cancel gives it the status of SIGTERM.
            cancelled_in_queue = pod.task in self._asked_to_make_room and known.exit_code == 143
            if life.exit_code not in (None, known.exit_code) and not (life.doomed or cancelled_in_queue):
                return f"{pod.name} exited with {life.exit_code}, and is shown as {known.state} {known.exit_code}"
            return None
        if (known.state, known.host) != (TaskState.RUNNING, pod.machine.name):
            return f"{pod.name} is on {pod.machine.name}, and is shown as {known.state} on {known.host}"
        for token, request in life.owed.items():
            if request.action is SignalAction.CANCEL or (
                request.action is SignalAction.SIGNAL and token not in pod.heard
            ):
                return f"{pod.name} lives on without its {request.action} {token}"
            if token not in pod.tokens:
                return f"{pod.name} was never told of {request.action} {token}"
        if not pod.has_lease:
            return f"{pod.name} has no lease"
        if pod.holds - {SUSPEND_HOLD, DOUBT_HOLD} or (
            SUSPEND_HOLD in pod.holds and life.last_word and life.last_word.action is SignalAction.RESUME
        ):
            return f"{pod.name} is still held by {sorted(pod.holds)}"
        return None
