"""How many workers each host should gain, and which workers should go. Pure."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sojourn.model.hosts import HostInfo, HostState
from sojourn.model.selectors import matches

MAX_WORKERS = 1000


@dataclass(frozen=True)
class WorkerLimits:
    """What the user asks of a pool."""

    max_workers: int = MAX_WORKERS
    cpus: float = 1.0
    memory_bytes: int | None = None
    hosts: tuple[str, ...] = ()


@dataclass(frozen=True)
class WorkerInfo:
    """A worker that answers, or is on its way."""

    task: str
    host: str
    joined: bool = True
    retiring: bool = False


@dataclass(frozen=True)
class Changes:
    hire: dict[str, int]  # by host
    retire: tuple[str, ...]


def places(host: HostInfo, terms: WorkerLimits, uid: int) -> int:
    """How many of this user's workers it has room for."""
    is_open = host.state is HostState.UP or (host.state is HostState.OWNED and uid in host.present)
    if not (is_open and host.cpus and matches(host.host, terms.hosts)):
        return 0
    count = max(1, int(host.cpus / terms.cpus + 1e-6))
    if terms.memory_bytes and host.memory_bytes:
        return min(count, max(1, host.memory_bytes // terms.memory_bytes))
    return count


def plan(
    hosts: Sequence[HostInfo],
    hands: Sequence[WorkerInfo],
    terms: WorkerLimits,
    uid: int,
    demand: int,
    barred: Collection[str],
) -> Changes:
    """Only the total is kept to. Where a worker runs, once it has started, is the balancer's business."""
    staying = [hand for hand in hands if not hand.retiring]
    present = Counter(hand.host for hand in staying)
    # A worker that answers is of use, though its host's daemons are silent or it takes no more.
    room = {
        host.host: present[host.host] if host.state is HostState.UNKNOWN else places(host, terms, uid) for host in hosts
    }
    room |= {host: min(room.get(host, 0), present[host]) for host in barred}
    wanted = min(sum(room.values()), terms.max_workers, demand)

    retire = []
    for _ in range(len(staying) - wanted):
        leaver = max(staying, key=lambda hand: (present[hand.host] - room.get(hand.host, 0), not hand.joined))
        staying.remove(leaver)
        present[leaver.host] -= 1
        retire.append(leaver.task)

    hire: Counter[str] = Counter()
    busy = {host.host: (host.load or 0.0) / (host.cpus or 1.0) for host in hosts}
    for _ in range(min(wanted - len(staying), terms.max_workers - len(hands))):
        free = (host for host in room if present[host] < room[host])
        best = min(free, key=lambda host: (busy[host] + hire[host] / room[host], present[host] / room[host], host))
        present[best] += 1
        hire[best] += 1
    return Changes(dict(hire), tuple(retire))
