"""A migrator: its recovery, the requests that it answers, and its heartbeats."""

from contextlib import suppress

from msgspec.structs import replace

from sojourn.errors import ErrorKind, SojournError
from sojourn.messages.reports import Heartbeat
from sojourn.model.hosts import Contact
from sojourn.model.moves import RESTORE_MODE, MoveInfo, MoveOutcome
from sojourn.model.reasons import Reason
from sojourn.model.tasks import StreamPosition
from sojourn.protocol import contact, destination, source
from sojourn.protocol.signals import cause_to_abort
from sojourn_migrator.lifecycle import task as lifecycle
from tests.simulation import checkpoints
from tests.simulation.fencing import Fencing
from tests.simulation.incoming import IncomingMove
from tests.simulation.keeper import Pod
from tests.simulation.machines import Program
from tests.simulation.outgoing import TROUBLE, OutgoingMove
from tests.simulation.scheduler import Flag, Wait
from tests.simulation.tasks import Entry, Tasks

REPORT_SECONDS = 2.0


class Migrator(Program):
    def __init__(self, machine):
        super().__init__(machine)
        self.tasks, self.outgoing, self.incoming = Tasks(self), {}, {}
        disk, by_pod = machine.disk, self.tasks.recover()
        self._unreported = {move: (Entry(self, "outcomes", move), info) for move, info in disk["outcomes"].items()}
        self._ends_reported, self._term = set(), 0
        for info, pod, state in disk["departures"].values():
            outgoing = OutgoingMove(self, info, by_pod.get(pod))
            outgoing.operation.committed = not state.undecided
            self.spawn(outgoing.run(source.step(state, source.Restarted())))
        for move, (origin, pod, state) in disk["arrivals"].items():
            self.spawn(IncomingMove(self, move, origin, state, by_pod.get(pod)).feed(destination.Restarted()))
        self.tasks.resume({pod for journal in ("departures", "arrivals") for _, pod, _ in disk[journal].values()})
        self._fencing, self._next_sent = Fencing(self), Flag()
        self.spawn(self._report_for_ever())

    def forgot(self, host):
        return host != self.name and host in self.machine.disk["roster"].get("barred", ())

    # From users and the balancer.

    async def migrate(self, task_id, to, check_only):
        if (task := self.tasks.own(task_id)).hindered or to == self.name:
            raise SojournError("It cannot move.", ErrorKind.REFUSED)
        record = task.state
        outgoing = OutgoingMove(self, self._new_move(task_id, record.epoch, to), task, record.spec, record.checkpoints)
        self.spawn(outgoing.run(source.begin(record.epoch, check_only)))

    async def restore_on(self, known, checkpoint, to):
        info = replace(self._new_move(known.task, known.epoch, to), mode=RESTORE_MODE)
        spec, image = self.world.specs[known.task], self.world.checkpoints[checkpoint.number]
        self.spawn(
            OutgoingMove(self, info, None, spec, known.checkpoints, image, known.restores + 1).run(
                source.begin(known.epoch)
            )
        )

    async def save(self, task_id, stop):
        await Wait(2, self.tasks.own(task_id).idle)
        self.spawn(checkpoints.save(self, self.tasks.own(task_id), stop))

    async def preempt(self, task_id):
        if (task := self.tasks.own(task_id)).idle.is_set and not task.state.command_pending:
            await checkpoints.preempt(self, task, lifecycle.PreemptionEnded())

    async def end_all_pods(self):
        return await self._fencing.end_all_pods()

    async def deliver(self, task_id, requests, sent_at):
        skew = self.machine.wall_time() - sent_at
        requests = [replace(one, stored_at=one.stored_at and one.stored_at + skew) for one in requests]
        if transit := (task := self.tasks.own(task_id)).operation:
            if cause := cause_to_abort(requests):
                transit.abort(cause)
            if await self.tasks.tell(task, requests):
                return True
            await Wait(0.25, transit.ended)
        return await self.tasks.tell(self.tasks.own(task_id), requests)

    async def abort(self, task_id):
        for outgoing in self.outgoing.values():
            if outgoing.info.task == task_id:
                outgoing.operation.abort(Reason(ErrorKind.ABORTED, "It was aborted by its user."))

    async def stage(self, spec, epoch, restores):
        if self.tasks.knows(spec.task):
            raise SojournError("It has such a task already.", ErrorKind.ELSEWHERE)
        self.tasks.build(task := await self.tasks.reserve(spec, epoch, StreamPosition(restores), staged=True))
        await self.tasks.admit(task)

    async def release(self, task_id, withdraw):
        task = self.tasks.own(task_id)
        if withdraw and task.idle.is_set:
            await self.tasks.discard(task)
        elif task.state.command_pending and task.state.ended_at and not withdraw:
            raise SojournError("It no longer waits here.")
        elif task.state.command_pending and not withdraw:
            await self.tasks.await_lease(task)
            try:
                await self.tasks.call(task, Pod.start)
            except SojournError as error:
                raise SojournError(str(error)) from None
            await self.tasks.apply(task, lifecycle.CommandBegan())

    def _new_move(self, task_id, epoch, to):
        self.world.moves += 1
        move = f"{self.world.number():012x}"
        self.world.note(self.name, "begins", move, "of", task_id, "to", to, "at epoch", epoch)
        return MoveInfo(move, task_id, self.name, to, MoveOutcome.UNKNOWN, self.machine.wall_time(), epoch)

    # From other migrators.

    async def offer(self, move, origin, spec, epoch, checkpoints, rewind, restores):
        if move in self.incoming:
            raise SojournError("That move has been offered before.")
        for stale in [incoming for incoming in self.incoming.values() if incoming.state.undecided and incoming.offered]:
            if stale.offered[0] == spec.task and stale.offered[1] <= epoch - restores:
                await stale.feed(destination.Failed(TROUBLE))
        if self.tasks.knows(spec.task) or move in self.incoming:
            raise SojournError("It is still settling its last move.", ErrorKind.REFUSED)
        await IncomingMove(self, move, origin, destination.begin(epoch)[0]).prepare(spec, epoch, checkpoints, rewind)

    async def is_traceable(self, _, theirs):
        return contact.are_together(theirs, self.machine.contact) or await self.deliver_heartbeat()

    async def restore(self, move, image, afresh):
        if move not in self.incoming or self.incoming[move].state.phase is not destination.Phase.RECEIVING:
            raise SojournError("It gave the move up.")
        await self.incoming[move].restore(image, afresh)

    async def go(self, move, epoch):
        return await self.incoming[move].go(epoch) if move in self.incoming else None

    async def close(self, move):
        if move in self.incoming:
            await self.incoming[move].feed(destination.SourceFinished())

    async def inquire(self, move):
        return move in self.outgoing

    # To the balancer.

    async def record(self, info):
        entry = Entry(self, "outcomes", info.move)
        await entry.write(info, "outcome")
        self._unreported[info.move] = entry, info

    async def deliver_heartbeat(self):
        self.tasks.changed.set()
        return await Wait(2 * REPORT_SECONDS, sent := self._next_sent) and sent.value

    async def _report_for_ever(self):
        while True:
            self.tasks.changed.clear()
            sent, self._next_sent, answered = self._next_sent, Flag(), False
            with suppress(SojournError):
                await self._report()
                answered = True
            sent.set(answered)
            await Wait(1, self.tasks.changed)

    async def _report(self):
        tasks, moves = self.tasks, list(self._unreported.values())
        named = [task for task in tasks.held.values() if task.state.pod not in self._ends_reported]
        ended = {task.state.pod for task in named if task.state.ended_at}
        leaving = [one.info.task for one in self.outgoing.values() if one.state.phase is source.Phase.OVER]
        live_moves = (one.info for one in self.outgoing.values() if one.info.mode != RESTORE_MODE)
        report = Heartbeat(
            tuple(task.info() for task in named),
            tuple(info for _, info in moves),
            reserved=(*(task.id for task in tasks.reserved.values()), *leaving),
            leases=self._fencing.wanted_leases(),
            roster_version=self.machine.disk["roster"].get("version", 0),
            destinations={info.task: info.destination for info in live_moves},
            contact=self.machine.contact,
            unknown_moves=tuple(one.info.task for one in self.outgoing.values() if one.is_unknown_there),
        )
        asked_at = self.machine.monotonic()
        receipt = await self.ask("balancer", REPORT_SECONDS, "report", self.name, report)
        self.machine.disk["roster"] = {"version": receipt.roster_version, "barred": receipt.roster.blocked}
        self.machine.contact = Contact(receipt.term, receipt.answered_at)
        self._fencing.learn(receipt, asked_at)
        for task_id, epoch in receipt.superseded:
            tasks.supersede(task_id, epoch)
        if receipt.term > self._term:
            self._term = receipt.term
            self._ends_reported.clear()
        self._ends_reported |= ended
        for entry, info in moves:
            del self._unreported[info.move]
            await entry.drop()
