"""The scheduling policy: `plan(snapshot)` decides where tasks start, when they move and which are evicted.

The policy is pure: it has no clock, socket or file. docs/policy.md explains it.
"""

from sojourn.policy import balancing, eviction, queueing
from sojourn.policy.decisions import Plan, PlanDecision
from sojourn.policy.guarantees import Guarantees
from sojourn.policy.projected_state import ProjectedState
from sojourn.policy.snapshot import (
    NEW_TASK_LOAD,
    FileUse,
    HostView,
    MoveTiming,
    NewTask,
    PoolSnapshot,
    StartRequest,
    TaskView,
    UserView,
)

__all__ = [
    "NEW_TASK_LOAD",
    "FileUse",
    "HostView",
    "MoveTiming",
    "NewTask",
    "Plan",
    "PlanDecision",
    "PoolSnapshot",
    "StartRequest",
    "TaskView",
    "UserView",
    "plan",
]


def plan(snapshot: PoolSnapshot) -> Plan:
    return project(snapshot).plan


def project(snapshot: PoolSnapshot) -> ProjectedState:
    """Make the plan, and return it as part of the state that it leads to.

    Work that has a deadline chooses its hosts first, and load balancing gets the room that is left.
    """
    state = ProjectedState(snapshot)
    guarantees = Guarantees(state)
    guarantees.start_or_reserve(snapshot.requests)
    eviction.vacate(state)
    guarantees.make_room()
    eviction.relieve_memory(state)
    eviction.clear_hosts(state)
    served = state.plan.starts.keys() | state.plan.reservations.keys()
    if waiting := [request for request in snapshot.requests if request.id not in served]:
        queueing.admit(state, waiting, guarantees.reserved_hosts)
    if snapshot.automatic:
        balancing.bring_home(state)
        balancing.balance(state)
    return state
