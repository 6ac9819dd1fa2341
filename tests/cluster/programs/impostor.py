"""Puts requests to a testbed's daemons with some key, in root's name, and prints what came of each.

    impostor.py KEY-FILE SECONDS HOST:ROLE...

Standard input is an expression for the list of requests.
"""

import asyncio
import json
import sys
import types
from pathlib import Path

from sojourn.config.paths import MEMBERS_FILE
from sojourn.errors import SojournError
from sojourn.membership.members import Identity, Members, Role
from sojourn.messages import commands
from sojourn.model import record, tasks
from sojourn.rpc import envelope
from sojourn.rpc.zmq_transport import BALANCER_PORT, MIGRATOR_PORT, Transport
from sojourn_migrator import main  # noqa: F401  (which loads every kind of request)
from sojourn_migrator.messages import migration

ROOT = record.User(0, 0, (), "root")


def every_kind():
    """With no fields, so that none can do harm: one that is taken from this key fails as malformed."""
    names = {kind.__name__ for kind in envelope.Call.__subclasses__()}
    return [types.new_class(name, (envelope.Call[object],), {"frozen": True})() for name in sorted(names)]


async def ask_all(key, seconds, *places):
    wire = Transport(Identity.load_or_make(Path(key)), Members(MEMBERS_FILE))
    names = {"messages": commands, "model": tasks, "handshake": migration, "every_kind": every_kind}
    asks = eval(sys.stdin.read(), names)

    async def outcome(host, role, ask):
        port = BALANCER_PORT if role == Role.BALANCER else MIGRATOR_PORT
        try:
            return f"done: {await wire.call(wire.members.find(host, Role(role)), port, ask, float(seconds), ROOT)}"
        except SojournError as error:
            return "silence" if error.is_unanswered else str(error)

    async def outcomes(place):
        return {type(ask).__name__: await outcome(*place.split(":"), ask) for ask in asks}

    print(json.dumps(await asyncio.gather(*map(outcomes, places))))


asyncio.run(ask_all(*sys.argv[1:]))
