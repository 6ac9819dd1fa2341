"""Carries out the balancer's orders, after checking that they come from the leading balancer."""

import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import orders, task_requests
from sojourn.model.moves import MoveInfo, MoveOptions
from sojourn.rpc import envelope
from sojourn.rpc.zmq_transport import Origin
from sojourn_migrator.checkpoint.job_checkpoints import BALANCER, JobCheckpointer
from sojourn_migrator.move.outgoing import OutgoingMoves
from sojourn_migrator.service.fencing import Fencing
from sojourn_migrator.service.heartbeat import check_term
from sojourn_migrator.service.starter import TaskStarter
from sojourn_migrator.service.task_requests import TaskRequests
from sojourn_migrator.tasks.task import Task


class BalancerOrders:
    """Hands each of the balancer's orders to its handler. `router` is what the transport serves."""

    def __init__(
        self,
        outgoing: OutgoingMoves,
        starter: TaskStarter,
        requests: TaskRequests,
        checkpointer: JobCheckpointer,
        fencing: Fencing,
        others: dict[type, Callable[[Origin, Any], Awaitable[object]]],
    ) -> None:
        self._outgoing, self._context, self._requests = outgoing, outgoing.context, requests
        self._tasks = outgoing.context.tasks
        self._handlers: dict[type, Callable[[Origin, Any], Awaitable[object]]] = {
            orders.StartTask: starter.start,
            orders.ReleaseStaged: starter.release,
            task_requests.DeliverSignals: self._deliver,
            orders.UpdateNames: self._update_names,
            orders.MoveTask: self._move,
            orders.Preempt: lambda _, order: checkpointer.poll_preemption(order, partial(self._task_of, order)),
            orders.AnnounceLeader: self._follow_leader,
            orders.EndAllPods: fencing.end_all_pods,
            **others,
        }
        self.router = envelope.Router[Origin]()
        for kind in self._handlers:
            self.router.add(kind, self._carry_out)

    async def _carry_out(self, origin: Origin, order: Any) -> object:
        check_term(self._context.transport.members, order.term)
        return await self._handlers[type(order)](origin, order)

    async def _deliver(self, _: Origin, order: task_requests.DeliverSignals) -> bool:
        delivered = await self._requests.deliver(BALANCER, order)  # The balancer has checked who sent the signals.
        await self._context.heartbeat.flush()
        return delivered

    async def _update_names(self, _: Origin, order: orders.UpdateNames) -> None:
        self._tasks.environment.hosts_files.update(order.names)

    async def _follow_leader(self, origin: Origin, _: orders.AnnounceLeader) -> None:
        self._context.transport.leader = origin.member.host
        self._tasks.changed.set()

    async def _move(self, _: Origin, order: orders.MoveTask) -> MoveInfo:
        if (task := self._task_of(order)).spec.pinned:
            raise SojournError(f"{task.id} is pinned.", ErrorKind.REFUSED)
        # The order's limit applies only to the estimate. On a busy host the freeze takes longer, but a rollback would
        # pause the task about as long and leave the task on that host.
        budget = math.inf if order.must_leave else None
        options = MoveOptions(max_freeze_seconds=budget, max_estimate_seconds=order.max_freeze_seconds)
        destination, why = order.destination, order.why
        return self._outgoing.begin(task, destination, why, check_only=False, move_locks=False, options=options)

    def _task_of(self, order: orders.MoveTask | orders.Preempt) -> Task:
        """Return the task that an order names, unless the task has changed since the balancer's plan."""
        task, host = self._tasks.admitted.get(order.task), self._tasks.host
        if task is None or task.state.epoch != order.epoch or task.state.command_pending or not task.idle.is_set():
            raise SojournError(f"{host} no longer has {order.task} in the expected state.", ErrorKind.ELSEWHERE)
        return task
