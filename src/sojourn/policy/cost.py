"""The cost of having a task on a host, as a sum of named terms. docs/policy.md explains each term.

The unit is the time that all threads on the host together spend for each second of work on the fastest core. Each of
the first four terms is the change that the task makes to a total for the whole host. A move that lowers these terms for
its task therefore also lowers the cost of the whole pool.
"""

from math import log
from typing import NamedTuple

from sojourn.policy.snapshot import HostView, TaskView

LOW_MEMORY_SHARE = 0.1  # the memory term starts when less than this share of a host's memory is free
MEMORY_WEIGHT = 4.0  # the memory term of a host with no free memory
SWAP_FACTOR = 4.0  # such a host also loses this many times its usual cost to swapping
OWNER_WEIGHT = 4.0  # an owner who runs short commands all the time counts as this many tasks
EXIT_WEIGHT = 0.3
CLOSING_WEIGHT, CLOSING_SECONDS = 0.5, 600.0
LOAD_MARGIN = 0.25  # added to a destination's load, so that noise in the samples never looks like a gain
_LEAST_CPU = 0.01  # the fewest cores that a task is taken to use, which is the resolution of a load

# The weights in the `company` term. The first four are shares of the new task's `cpu` term.
AWAY_WEIGHT = 0.12  # on any host but the job's home
SIBLING_WEIGHT = 0.15  # for each task of the same job on the host
BUSY_WEIGHT = 0.3  # when all of the host's cores are in use
FOREIGN_WEIGHT = 0.5  # on a host that does not belong to the job's priority group
YOUTH_WEIGHT = 0.2  # a share of the `crowding` term, on a host with a task that has just begun
SHARED_CORE_COST = 1000.0  # for a rank on another rank's core


class CostTerms(NamedTuple):
    """The terms whose sum is a task's cost on a host. `sojourn why` shows them under these field names."""

    cpu: float  # how slowly the task itself runs
    crowding: float  # what the other work on the host loses
    memory: float
    owner: float  # what the owner's next short commands lose
    exit: float  # the task could not move on to hosts that lack this host's CPU instructions
    closing: float
    company: float = 0.0  # for a start: prefers the job's home, its group's hosts, and hosts without its other tasks
    move: float = 0.0  # for a move: its duration, divided by the time that the task is expected to stay
    files: float = 0.0  # away from its home, for a task that mostly does I/O: its wait for the home's files


def stretch(host: HostView, load: float) -> float:
    """Return how many times longer a thread takes at this load than on an idle core of the fastest kind."""
    crowding = (load if load > 1.0 else 1.0) / host.cpus  # avoids `max`, which is slow
    return (crowding if crowding > 1.0 else 1.0) / host.speed


def marginal_cost(host: HostView, load: float) -> float:
    """Return the marginal cost of load on the host.

    For each unit of its load, no task costs less than this to add, and no task saves more than this by leaving.
    """
    return stretch(host, load) * (2 if load > max(host.cpus, 1.0) else 1)


def shortage(host: HostView, spare_bytes: float) -> float:
    tight = LOW_MEMORY_SHARE * host.memory_bytes
    return MEMORY_WEIGHT * ((tight - spare_bytes) / tight) ** 2 if spare_bytes < tight > 0 else 0.0


def youth(cpu_seconds: float) -> float:
    """Return 1 for a task that has just begun, and less the longer the task has run.

    A delay matters more to a short task than to a long one, and a young task is more likely to be short.
    """
    return 1 / (1 + log(1 + cpu_seconds) / 4)


def terms(host: HostView, others: float, spare_bytes: float, load: float, size_bytes: int, no_exit: float) -> CostTerms:
    """Return the cost of adding a task with this `load` and `size_bytes` to the host.

    `others` and `spare_bytes` are the host's load and free memory without the task. `no_exit` is the share of all hosts
    that lack some of this host's CPU instructions.
    """
    with_it, without = stretch(host, others + load), stretch(host, others)
    memory = owner = 0.0
    if spare_bytes - size_bytes < LOW_MEMORY_SHARE * host.memory_bytes > 0:
        memory = shortage(host, spare_bytes - size_bytes) - shortage(host, spare_bytes)
        swapping = (others + load) * with_it * (spare_bytes <= size_bytes) - others * without * (spare_bytes <= 0)
        memory += SWAP_FACTOR * swapping
    if host.owner_activity:
        owner = OWNER_WEIGHT * host.owner_activity * (stretch(host, others + load + 1) - stretch(host, others + 1))
    cpu, crowding = load * with_it, others * (with_it - without)
    closing = load * CLOSING_WEIGHT * (host.closes_in_seconds < CLOSING_SECONDS)
    return CostTerms(cpu, crowding, memory, owner, load * EXIT_WEIGHT * no_exit, closing)


def files(task: TaskView) -> float:
    """Return the `files` term that the task has on every host but its home.

    The other terms are for the work that the task does in a second now. A task that is at home does more work in a
    second than it did when its wait was measured, so the wait is scaled to that work.
    """
    if (use := task.file_use) is None:
        return 0.0
    return use.waiting * (max(1.0, task.load / max(use.cpu, _LEAST_CPU)) if task.host == task.home else 1.0)


def company(
    host: HostView, others: float, base: float, *, at_home: bool, foreign: bool, siblings: int, stacked: int
) -> float:
    """Return the term that breaks ties between similar hosts when a task starts.

    The term is small compared with a real difference in load, and large compared with noise in the samples.
    """
    shares = AWAY_WEIGHT * (not at_home) + FOREIGN_WEIGHT * foreign + SIBLING_WEIGHT * siblings
    shares += BUSY_WEIGHT * min(1.0, others / host.cpus)
    return base * shares + SHARED_CORE_COST * stacked
