"""Starts or restores the tasks that wait for a host, as the balancer's `jobs/` folder does."""

from contextlib import suppress

from msgspec.structs import replace

from sojourn.balancer.state import lost_tasks
from sojourn.errors import SojournError
from sojourn.model.limits import START_SECONDS
from sojourn.model.tasks import TaskInfo, TaskState
from tests.simulation.scheduler import Wait


class Restarts:
    def __init__(self, balancer):
        self._balancer, self._registry, self._world = balancer, balancer.registry, balancer.world
        self._disk, self.busy = balancer.machine.disk, set()

    def round(self):
        registry = self._registry
        for task_id, releasing in self._disk["starts"].items():  # that the last balancer left half done
            if task_id not in self.busy:
                self._see_to(task_id, self._release if releasing else self._put_back)
        for task_id in sorted(registry.waiting - self.busy - registry.claims.keys()):
            task = registry.tasks[task_id]
            if task.in_queue and task.restarting and (saved := lost_tasks.from_checkpoint([task], self._balancer.gone)):
                self._balancer.put(task := saved[0])
            hosts = [host for host in self._world.hosts if self._answers(host)]
            if hosts and not self._balancer.is_cancelled(task_id):
                host = self._world.random.choice(hosts)
                if task.in_queue:
                    self._see_to(task_id, self._build, self._claim(task, host))
                else:
                    self._see_to(task_id, self._recall, task, host)

    def _answers(self, host):
        return self._registry.answers(host, self._balancer.machine.monotonic()) and not self._balancer.forgot(host)

    def _see_to(self, task_id, work, *arguments):
        async def see_to():
            with suppress(SojournError):
                await work(task_id, *arguments)
            self.busy.remove(task_id)

        self.busy.add(task_id)
        self._balancer.spawn(see_to())

    async def _recall(self, _, task, host):
        checkpoint = task.checkpoints[-1]
        holder = self._world.random.choice(checkpoint.hosts)
        await self._balancer.ask(holder, 6, "restore_on", task, checkpoint, host)
        await Wait(2)

    def _claim(self, task, host):
        spec = self._world.specs[task.task]
        self._world.seen["restart", "from the start"] += 1
        self._balancer.save("starts", self._disk["starts"] | {task.task: False})
        self._balancer.put(
            claim := replace(TaskInfo.of(spec, host, TaskState.QUEUED, task.epoch + 1), restores=task.restores + 1)
        )
        self._registry.starting.add(task.task)
        return claim

    async def _build(self, task_id, claim):
        spec, built = self._world.specs[task_id], False
        with suppress(SojournError):
            await self._balancer.ask(claim.host, START_SECONDS, "stage", spec, claim.epoch, claim.restores)
            built = True
        self._registry.starting.discard(spec.task)
        await (self._release(spec.task) if built and self._answers(claim.host) else self._put_back(spec.task, built))

    async def _put_back(self, task_id, withdraw=True):
        if withdraw and (host := self._registry.tasks[task_id].host):
            with suppress(SojournError):
                await self._balancer.ask(host, START_SECONDS, "release", task_id, True)
        known = self._registry.tasks[task_id]
        queued = TaskInfo.of(self._world.specs[task_id], "", TaskState.QUEUED, known.epoch + 1)
        self._balancer.put(replace(queued, in_queue=True, restarting=known.restarting, restores=known.restores))
        self._done(task_id)
        await Wait(2)

    async def _release(self, task_id):
        self._balancer.save("starts", self._disk["starts"] | {task_id: True})
        task = self._registry.tasks[task_id]
        if not (task.is_inactive or self._answers(task.host)):
            await Wait(2)
            return
        if task.state is TaskState.QUEUED and not task.restarting:
            try:
                await self._balancer.ask(task.host, START_SECONDS, "release", task_id, False)
            except SojournError as error:
                if error.is_unanswered:
                    raise
                await self._balancer.cancel(task_id)
        self._done(task_id)

    def _done(self, task_id):
        self._balancer.save("starts", {one: flag for one, flag in self._disk["starts"].items() if one != task_id})
