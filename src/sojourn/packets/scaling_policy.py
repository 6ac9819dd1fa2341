"""Decides how many workers to start on each host, and which workers to retire. This module is pure."""

from collections import Counter
from collections.abc import Collection, Sequence

from sojourn.model.hosts import HostInfo, HostState
from sojourn.model.record import Record
from sojourn.model.selectors import host_matches

MAX_WORKERS = 1000


class WorkerLimits(Record, frozen=True):
    """Holds the user's limits on the number, size and hosts of a pool's workers."""

    max_workers: int = MAX_WORKERS
    cpus: float = 1.0
    memory_bytes: int | None = None
    hosts: tuple[str, ...] = ()


class WorkerInfo(Record, frozen=True):
    """Describes a worker that is responsive or is still starting."""

    task: str
    host: str
    joined: bool = True
    retiring: bool = False


class ScalingPlan(Record, frozen=True):
    """Lists the workers to start and the workers to retire."""

    start: dict[str, int]  # the number of new workers, by host
    retire: tuple[str, ...]


def worker_slots(host: HostInfo, limits: WorkerLimits, uid: int) -> int:
    """Return how many of this user's workers fit on the host."""
    is_open = host.state is HostState.UP or (host.state is HostState.OWNED and uid in host.present)
    if not (is_open and host.cpus and host_matches(host.host, limits.hosts)):
        return 0
    count = max(1, int(host.cpus / limits.cpus + 1e-6))
    if limits.memory_bytes and host.memory_bytes:
        return min(count, max(1, host.memory_bytes // limits.memory_bytes))
    return count


def plan(
    hosts: Sequence[HostInfo],
    workers: Sequence[WorkerInfo],
    limits: WorkerLimits,
    uid: int,
    demand: int,
    avoided: Collection[str],
) -> ScalingPlan:
    """Return the changes that bring the number of workers to the demand, within the limits.

    Only the total is corrected, because the balancer decides where a worker runs once it has started. No worker is
    started on an `avoided` host.
    """
    staying = [worker for worker in workers if not worker.retiring]
    counts = Counter(worker.host for worker in staying)
    # A responsive worker stays useful even if its host's daemons are silent, or its host is avoided.
    room = {
        host.host: counts[host.host] if host.state is HostState.UNKNOWN else worker_slots(host, limits, uid)
        for host in hosts
    }
    room |= {host: min(room.get(host, 0), counts[host]) for host in avoided}
    wanted = min(sum(room.values()), limits.max_workers, demand)

    retire = []
    for _ in range(len(staying) - wanted):
        surplus = max(staying, key=lambda one: (counts[one.host] - room.get(one.host, 0), not one.joined))
        staying.remove(surplus)
        counts[surplus.host] -= 1
        retire.append(surplus.task)

    starts: Counter[str] = Counter()
    busy = {host.host: (host.load or 0.0) / (host.cpus or 1.0) for host in hosts}
    for _ in range(min(wanted - len(staying), limits.max_workers - len(workers))):
        free = (host for host in room if counts[host] < room[host])
        best = min(free, key=lambda host: (busy[host] + starts[host] / room[host], counts[host] / room[host], host))
        counts[best] += 1
        starts[best] += 1
    return ScalingPlan(dict(starts), tuple(retire))
