"""The cost of having a task on a host, as a sum of named terms. docs/policy.md explains each.

The unit is the second that all on the host together spend for each second's worth of work on the fastest core. The
first four terms are differences of one figure for the whole host, so a move that lowers them for its task lowers
them for the pool.
"""

from math import log
from typing import NamedTuple

from sojourn.policy.snapshot import Host

TIGHT = 0.1  # of a host's memory: with less room than this, the memory term sets in
MEMORY_WEIGHT = 4.0  # what a host costs once it has no room at all
SWAPPING = 4.0  # and how many times its usual cost it is taken to lose to swapping then
OWNER_WEIGHT = 4.0  # how many tasks an owner who is typing commands all the time counts for
EXIT_WEIGHT = 0.3
CLOSING_WEIGHT, CLOSING_SECONDS = 0.5, 600.0
LOAD_MARGIN = 0.25  # added to a destination's load, so that noise in the samples never looks like a gain

# The parts of `company`. The first four are shares of a new task's `cpu` term.
AWAY = 0.12  # from the host that it was submitted on
SIBLING = 0.15  # for each task of its job that is there
HEADROOM = 0.3  # with all of the host's cores in use
FOREIGN = 0.5  # off its priority group's hosts
YOUTH = 0.2  # of its `crowding` term, beside a task that has only just begun
STACKED = 1000.0  # for a rank on another rank's core


class CostTerms(NamedTuple):
    cpu: float  # the task's own pace
    crowding: float  # what the others there lose by it
    memory: float
    owner: float  # what its owner's next short commands lose by it
    exit: float  # its processor has instructions that other hosts lack, so the task could not go on to those
    closing: float
    company: float = 0.0  # of a start: near home, in its group's own hosts, and apart from the rest of its job
    move: float = 0.0  # of a move: what that takes, spread over the time that the task is expected to stay


def stretch(host: Host, load: float) -> float:
    """How many times longer than on an idle core of the fastest kind each thread takes."""
    crowding = (load if load > 1.0 else 1.0) / host.cpus  # without `max`, which is slow
    return (crowding if crowding > 1.0 else 1.0) / host.speed


def slope(host: Host, load: float) -> float:
    """What a sliver more of load costs: no task costs less to add, for its load, and none saves more by leaving."""
    return stretch(host, load) * (2 if load > max(host.cpus, 1.0) else 1)


def shortage(host: Host, spare_bytes: float) -> float:
    tight = TIGHT * host.memory_bytes
    return MEMORY_WEIGHT * ((tight - spare_bytes) / tight) ** 2 if spare_bytes < tight > 0 else 0.0


def youth(cpu_seconds: float) -> float:
    """A delay means more to a short task than to a long one, and a young task is the likelier to be short."""
    return 1 / (1 + log(1 + cpu_seconds) / 4)


def terms(host: Host, others: float, spare_bytes: float, load: float, size_bytes: int, shut_out: float) -> CostTerms:
    """`others` and `spare_bytes` are the host's load and room without the task. `shut_out` is a share of all hosts."""
    with_it, without = stretch(host, others + load), stretch(host, others)
    memory = owner = 0.0
    if spare_bytes - size_bytes < TIGHT * host.memory_bytes > 0:
        memory = shortage(host, spare_bytes - size_bytes) - shortage(host, spare_bytes)
        memory += SWAPPING * (
            (others + load) * with_it * (spare_bytes <= size_bytes) - others * without * (spare_bytes <= 0)
        )
    if host.bustle:
        owner = OWNER_WEIGHT * host.bustle * (stretch(host, others + load + 1) - stretch(host, others + 1))
    return CostTerms(
        load * with_it,
        others * (with_it - without),
        memory,
        owner,
        load * EXIT_WEIGHT * shut_out,
        load * CLOSING_WEIGHT * (host.closes_in_seconds < CLOSING_SECONDS),
    )


def company(
    host: Host, others: float, base: float, *, at_home: bool, foreign: bool, siblings: int, stacked: int
) -> float:
    """Small beside a real difference in load, and large beside noise in the samples."""
    shares = AWAY * (not at_home) + FOREIGN * foreign + SIBLING * siblings + HEADROOM * min(1.0, others / host.cpus)
    return base * shares + STACKED * stacked
