"""People who move, abort, signal, suspend, cancel, checkpoint and restore tasks, with no regard for one another."""

import signal
from contextlib import suppress

from sojourn.errors import SojournError
from sojourn.model.signals import SignalAction, SignalRequest

# Between one suspend or resume of a job and the next. Closer ones may cross, if only one goes by the balancer.
WORD_SECONDS = 8.0


class Users:
    def __init__(self, world):
        self._world, self._random, self._last_words = world, world.random, {}
        self._commands = {
            self._migrate: 20,
            self._abort: 1,
            self._signal: 5,
            self._suspend_or_resume: 3,
            self._checkpoint: self._random.choice((1, 5)),
            self._preempt: 1,
            self._make_room: 0.5,
            self._restore: 8,
            self._cancel: self._random.choice((0.1, 1, 3)),
            self._finish: 0.2,
        }

    def act(self):
        """One command, typed on any host."""
        world, random = self._world, self._random
        migrator, task = world.machines[random.choice(world.hosts)].daemon, random.choice(list(world.specs))
        (command,) = random.choices(list(self._commands), list(self._commands.values()))
        if migrator.alive:
            migrator.spawn(self._try(command, migrator, task))

    @staticmethod
    async def _try(command, migrator, task):
        with suppress(SojournError):
            await command(migrator, task)

    @staticmethod
    async def migrate_to(migrator, task, to):
        with suppress(SojournError):
            await migrator.migrate(task, to, False)

    def _holder(self, task):
        """Return any host that has a record of the task, as a poll of the hosts or an old hint may."""
        machines = self._world.machines
        hosts = [host for host in self._world.hosts if task in machines[host].daemon.tasks.held]
        return self._random.choice(hosts or self._world.hosts)

    async def _migrate(self, migrator, task):
        to = self._random.choice(self._world.hosts)
        await migrator.ask(self._holder(task), 6, "migrate", task, to, self._random.random() < 0.03)

    async def _abort(self, migrator, task):
        """Send the abort to any host, since the source of a restore need not hold the task."""
        await migrator.ask(self._random.choice((self._holder(task), *self._world.hosts)), 6, "abort", task)

    async def _checkpoint(self, migrator, task):
        await migrator.ask(self._holder(task), 6, "save", task, self._random.random() < 0.5)

    async def _preempt(self, migrator, task):
        await migrator.ask(self._holder(task), 6, "preempt", task)

    async def _make_room(self, migrator, task):
        """Cancel a task with `restart` as the balancer does for a guarantee, so that it is queued again."""
        if self._world.specs[task].restart:
            request = SignalRequest(
                self._world.number(), SignalAction.CANCEL, signal.SIGTERM, preemption_reason="Room."
            )
            self._world.judge.asked_to_make_room(task)
            await migrator.ask(self._holder(task), 3, "deliver", task, [request], 0.0)

    async def _restore(self, migrator, task):
        known = await migrator.ask("balancer", 2, "find", task)
        if known.is_inactive and known.checkpoints:
            checkpoint, to = self._random.choice(known.checkpoints), self._random.choice(self._world.hosts)
            await migrator.sleep(0.5, 30)  # or another host's copy was tried first
            await migrator.ask(self._random.choice(checkpoint.hosts), 6, "restore_on", known, checkpoint, to)

    async def _signal(self, migrator, task):
        await self._notify(migrator, task, SignalAction.SIGNAL, signal.SIGUSR1)

    async def _cancel(self, migrator, task):
        await self._notify(migrator, task, SignalAction.CANCEL, signal.SIGTERM)

    async def _suspend_or_resume(self, migrator, task):
        job = self._world.specs[task].job
        if self._world.now - self._last_words.get(job, -WORD_SECONDS) >= WORD_SECONDS:
            self._last_words[job] = float("inf")
            try:
                await self._notify(migrator, task, self._random.choice((SignalAction.SUSPEND, SignalAction.RESUME)))
            finally:
                self._last_words[job] = self._world.now

    async def _notify(self, migrator, task, action, number=0):
        request = SignalRequest(self._world.number(), action, number)
        self._world.note("a user sends", action, request.token, "to the job of", task)
        try:
            await migrator.ask("balancer", 2, "notify", self._world.specs[task].job, request)
        except SojournError:  # the balancer may have it all the same
            await migrator.ask(self._holder(task), 3, "deliver", task, [request], 0.0)

    async def _finish(self, _, task):
        if not (pod := self._world.judge.lives[task].pod).holds and pod.has_lease:
            pod.exit(self._random.randrange(100))
