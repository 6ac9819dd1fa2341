"""The scheduling policy: `plan(snapshot)` decides where tasks start, when they move and which are evicted.

The policy is pure: it has no clock, socket or file. docs/policy.md explains it.
"""

from sojourn.policy import balancing, eviction, queueing
from sojourn.policy.decisions import Decision, Plan
from sojourn.policy.guarantees import Guarantees
from sojourn.policy.projected_state import ProjectedState
from sojourn.policy.snapshot import NEW_TASK_LOAD, Host, Newcomer, Prices, Request, Snapshot, Task

__all__ = ["NEW_TASK_LOAD", "Decision", "Host", "Newcomer", "Plan", "Prices", "Request", "Snapshot", "Task", "plan"]


def plan(snapshot: Snapshot) -> Plan:
    return play(snapshot).plan


def play(snapshot: Snapshot) -> ProjectedState:
    """Make the plan, and return it as part of the state that it leads to.

    Work that has a deadline chooses its hosts first, and load balancing gets the room that is left.
    """
    state = ProjectedState(snapshot)
    guarantees = Guarantees(state)
    guarantees.honour(snapshot.requests)
    eviction.vacate(state)
    guarantees.make_room()
    eviction.clear_hosts(state)
    served = state.plan.starts.keys() | state.plan.promises.keys()
    if waiting := [request for request in snapshot.requests if request.id not in served]:
        queueing.admit(state, waiting, guarantees.kept)
    if snapshot.automatic:
        balancing.balance(state)
    return state
