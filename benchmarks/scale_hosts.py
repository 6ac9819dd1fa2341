"""scale_hosts.py MEMBERS KEYS: plays a large pool to a real balancer, and counts how it is answered.

Each host has a migrator's and a monitor's CURVE connection, under their own keys. Each second the one reports its
tasks and the other sends a sample, as `HeartbeatSender` and the monitor do. The hosts take their turns
evenly over the second, which wakes the balancer most often. A line on standard input gets the counts so far.
"""

import itertools
import json
import math
import random
import resource
import select
import socket
import sys
import time
from collections import Counter
from pathlib import Path

import zmq
from msgspec.structs import replace

from sojourn.membership.members import Identity, Member, Members
from sojourn.messages import reports
from sojourn.model.hosts import HostAvailability, Sample, TaskSample
from sojourn.model.record import SEGMENT_BASE, User
from sojourn.model.tasks import TaskInfo, TaskSpec, TaskState
from sojourn.rpc import envelope
from sojourn.rpc.zmq_peer import now
from sojourn.rpc.zmq_transport import BALANCER_PORT, MIGRATOR_PORT
from sojourn.text import GIB, MIB
from sojourn_migrator.preflight.host_checks import instruction_sets

TASKS_PER_HOST, CORES, USERS = 10, 8, 50
REPORT_SECONDS, SAMPLE_SECONDS = 2.0, 1.0
_STANDING = HostAvailability(instructions=" ".join(sorted(instruction_sets())), vacate_seconds=30.0)
counts = Counter()


class Line:
    def __init__(self, context: zmq.Context, identity: Identity, balancer: Member) -> None:
        self._socket = dealer = context.socket(zmq.DEALER)
        dealer.linger, dealer.immediate, dealer.curve_serverkey = 0, True, balancer.key.encode()
        dealer.curve_publickey, dealer.curve_secretkey = identity.public.encode(), identity.secret.encode()
        dealer.connect(f"tcp://{balancer.address}:{BALANCER_PORT}")
        self._ids, self._open, self._clock_id = itertools.count(), {}, ""
        self._offset = math.inf  # of the balancer's clock: the least that any answer has shown

    def send(self, call: envelope.Call, seconds: float) -> None:
        expires = now() + self._offset + seconds
        request = replace(envelope.request(next(self._ids), call), clock_id=self._clock_id, expires=expires)
        try:
            sent_at = now()
            self._socket.send(envelope.encode(request), zmq.DONTWAIT)
            self._open[request.id] = call, sent_at, request.expires
        except zmq.Again:
            counts["failed"] += 1

    def answers(self) -> list[reports.HeartbeatReply]:
        """Return the replies that have come in time, by the balancer's clock. A monitor's replies are all None."""
        found = []
        while self._open:
            try:
                response = envelope.decode(self._socket.recv(zmq.DONTWAIT), envelope.ResponseEnvelope)
            except zmq.Again:
                break
            (call, sent_at, expires), self._clock_id = self._open.pop(response.id), response.clock_id
            self._offset = min(self._offset, response.clock - sent_at)
            if response.resend or response.error or response.clock > expires:
                counts["failed"] += 1
            else:
                counts["answered"] += 1
                found.append(envelope.result(call, response))
        return found


class Host:
    def __init__(self, name: str, number: int, migrator: Line, monitor: Line) -> None:
        self._migrator, self._monitor, self._draw = migrator, monitor, random.Random(number)
        self._tasks = [self._task(name, number * TASKS_PER_HOST + index) for index in range(TASKS_PER_HOST)]
        self._report = reports.Heartbeat((), names={task.segment: 0 for task in self._tasks})

    def _task(self, host: str, number: int) -> TaskInfo:
        who, draw = self._draw.randrange(USERS), self._draw
        user = User(2000 + who, 2000 + who, (100, 2000 + who), f"person{who}")
        command = "python3", "solve.py", "--input", f"/home/{user.name}/cases/{number}.dat", "--steps", "100000"
        address, age_seconds = f"10.201.{1 + number // 250}.{1 + number % 250}/16", draw.uniform(60, 86400)
        spec = TaskSpec(f"t{number}.0", None, user, command, address, time.time() - age_seconds)
        info = TaskInfo.of(replace(spec, segment=SEGMENT_BASE + who), host, TaskState.RUNNING, 1)
        return replace(info, cpu_seconds=0.8 * age_seconds, memory_bytes=draw.randint(16, 1024) * MIB)

    def sample(self) -> None:
        self._monitor.answers()
        uniform, share = self._draw.uniform, CORES / TASKS_PER_HOST
        uses = tuple(
            TaskSample(t.task, share * uniform(0.95, 1), uniform(0.95, 1), t.memory_bytes) for t in self._tasks
        )
        free_bytes = 30 * GIB - sum(use.memory_bytes for use in uses)
        sample = Sample(CORES, uniform(0, 0.1), 32 * GIB, free_bytes, uniform(0.2, 0.3), 0.0, 0.0, uses)
        self._monitor.send(reports.ReportSample(sample), SAMPLE_SECONDS)

    def report(self) -> None:
        for reply in self._migrator.answers():
            names = self._report.names | {names.segment: names.version for names in reply.names}
            learned = {"term": reply.term, "roster_version": reply.roster_version}
            self._report = replace(self._report, names=names, availability=_STANDING, **learned)
        self._tasks = [
            replace(task, cpu_seconds=task.cpu_seconds + 0.8, memory_bytes=task.memory_bytes + 4096)
            for task in self._tasks
        ]
        self._migrator.send(replace(self._report, tasks=tuple(self._tasks)), REPORT_SECONDS)


def main(members: str, keys: str) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    context, (balancer,) = zmq.Context(), Members(Path(members)).balancers()
    context.max_sockets = 16384
    hosts = [
        Host(name, number, *(Line(context, Identity(*pair), balancer) for pair in pairs))
        for number, (name, pairs) in enumerate(json.loads(Path(keys).read_text()).items())
    ]
    due = time.monotonic()
    for turn in itertools.cycle(range(len(hosts))):
        due = max(due + 1 / len(hosts), time.monotonic() - 1)
        if select.select([sys.stdin], [], [], max(0.0, due - time.monotonic()))[0]:
            if not sys.stdin.readline():
                return
            print(json.dumps(counts), flush=True)
        hosts[turn].report()
        hosts[turn - len(hosts) // 2].sample()


if __name__ == "__main__":
    # The balancer hails hosts that are slow to join. As to real ones, those connections then lie idle.
    with socket.create_server(("", MIGRATOR_PORT), backlog=4096):
        main(*sys.argv[1:])
