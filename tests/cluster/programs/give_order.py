"""give_order.py TERM TASK: with this host's balancer's key, gives h3 orders that would be the end of a task."""

import asyncio
import sys

from sojourn.config import paths
from sojourn.errors import SojournError
from sojourn.membership.members import Identity, Members
from sojourn.messages import orders, task_requests
from sojourn.model.signals import Notice, Verb
from sojourn.rpc.zmq_transport import Wire


async def main(term, task):
    wire = Wire(Identity.load_or_make(paths.STATE_FOLDER / "balancer/key"), Members(paths.MEMBERS_FILE))
    for order in (
        orders.Order(term, 1, task, "h2", ""),
        orders.Release(term, task, withdraw=True),
        task_requests.Deliver(task, (Notice(1, Verb.CANCEL, 9),), term=term),
        orders.Dismiss(term, frozenset()),
    ):
        try:
            print("done", await wire.ask_migrator("h3", order, 20))
        except SojournError as error:
            print(error.kind, error)


asyncio.run(main(int(sys.argv[1]), sys.argv[2]))
