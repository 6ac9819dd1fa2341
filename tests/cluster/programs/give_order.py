"""give_order.py TERM TASK: with this host's balancer's key, gives h3 orders that would be the end of a task."""

import asyncio
import sys

from sojourn.config import paths
from sojourn.errors import SojournError
from sojourn.membership.members import Identity, Members
from sojourn.messages import orders, task_requests
from sojourn.model.signals import SignalAction, SignalRequest
from sojourn.rpc.zmq_transport import Transport


async def main(term, task):
    transport = Transport(Identity.load_or_make(paths.STATE_FOLDER / "balancer/key"), Members(paths.MEMBERS_FILE))
    for order in (
        orders.MoveTask(term, 1, task, "h2", ""),
        orders.ReleaseStaged(term, task, withdraw=True),
        task_requests.DeliverSignals(task, (SignalRequest(1, SignalAction.CANCEL, 9),), term=term),
        orders.EndAllPods(term, frozenset()),
    ):
        try:
            print("done", await transport.ask_migrator("h3", order, 20))
        except SojournError as error:
            print(error.kind, error)


asyncio.run(main(int(sys.argv[1]), sys.argv[2]))
