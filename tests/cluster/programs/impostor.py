"""Sends requests to a testbed's daemons with a given key and in root's name, and prints the outcome of each.

    impostor.py KEY-FILE SECONDS HOST:ROLE,... FUNCTION [ARGUMENT...]

FUNCTION is the function in this file that makes the requests. The outcomes are listed by the requests' wire names.
"""

import asyncio
import json
import sys
import types
from pathlib import Path

from sojourn.config.paths import MEMBERS_FILE
from sojourn.errors import SojournError
from sojourn.membership.members import Identity, Members, Role
from sojourn.messages import commands, joining, reports  # noqa: F401  (for every_kind)
from sojourn.model.homes import Home
from sojourn.model.moves import MoveInfo, MoveOutcome
from sojourn.model.record import User
from sojourn.model.tasks import TaskInfo, TaskSpec, TaskState
from sojourn.rpc import envelope
from sojourn.rpc.zmq_transport import BALANCER_PORT, MIGRATOR_PORT, Transport
from sojourn_migrator import main  # noqa: F401  (which loads all other kinds of request)
from sojourn_migrator.messages import homes, migration

ROOT = User(0, 0, (), "root")


def ping():
    return [commands.Ping()]


def every_kind():
    """Return one request of each kind. They have no fields, so a daemon that accepts one rejects it as malformed."""
    names = {kind.wire_name for kind in envelope.Call.__subclasses__()}
    return [types.new_class(name, (envelope.Call[object],), {"frozen": True})() for name in sorted(names)]


def false_heartbeat(job, uid, epoch):
    """Claim that user1's task on h2 has exited there, has exited on h3, and has moved to h1."""
    task = f"{job}.0"
    rows = tuple(
        TaskInfo(task, job, None, "user1", int(uid), host, TaskState.EXITED, (), "", claimed_epoch, 0)
        for host, claimed_epoch in (("h2", 99), ("h3", int(epoch)))
    )
    move = MoveInfo("0" * 12, task, "h2", "h1", MoveOutcome.MOVED, 0, 99)
    return [reports.Heartbeat(rows, (move,), complete=False)]


def steps_of_move(move):
    return [
        migration.IsMoveActive(move),
        migration.FindProbes(move, ()),
        migration.Go(move, 2),
        migration.IsMoveTraceable(None),
        migration.CloseMove(move),
    ]


def home_claims(task, pod, uid, gid, epoch):
    spec = TaskSpec(task, None, User(int(uid), int(gid), (), "user1"), (), "", 0.0, home=Home("h1"))
    claim, files = homes.HomeClaim(spec, pod, int(epoch)), migration.CompareFiles("0" * 12, (), frozen=True)
    return [
        homes.OpenHomeFiles(claim, "0" * 12, bytes(32)),
        homes.CompareAtHome(claim, files),
        homes.CloseHomeFiles(claim),
    ]


async def send_all(key, seconds, places, function, *arguments):
    transport = Transport(Identity.load_or_make(Path(key)), Members(MEMBERS_FILE))
    requests = globals()[function](*arguments)

    async def outcome(place, request):
        host, role = place.split(":")
        port = BALANCER_PORT if role == Role.BALANCER else MIGRATOR_PORT
        try:
            member = transport.members.find(host, Role(role))
            return f"done: {await transport.call(member, port, request, float(seconds), ROOT)}"
        except SojournError as error:
            return "silence" if error.is_unanswered else str(error)

    async def outcomes(place):
        return {request.wire_name: await outcome(place, request) for request in requests}

    print(json.dumps(await asyncio.gather(*map(outcomes, places.split(",")))))


asyncio.run(send_all(*sys.argv[1:]))
