"""Where tasks start, when they move and who gives way: `plan(snapshot)`, pure. docs/policy.md explains it."""

from sojourn.policy import balancing, eviction, queueing
from sojourn.policy.decisions import Decision, Plan
from sojourn.policy.guarantees import Guarantees
from sojourn.policy.projected_state import ProjectedState
from sojourn.policy.snapshot import NEW_TASK_LOAD, Host, Newcomer, Prices, Request, Snapshot, Task

__all__ = ["NEW_TASK_LOAD", "Decision", "Host", "Newcomer", "Plan", "Prices", "Request", "Snapshot", "Task", "plan"]


def plan(snapshot: Snapshot) -> Plan:
    return play(snapshot).plan


def play(snapshot: Snapshot) -> ProjectedState:
    """What has a deadline chooses first, and balance takes what is left."""
    board = ProjectedState(snapshot)
    guarantees = Guarantees(board)
    guarantees.honour(snapshot.requests)
    eviction.vacate(board)
    guarantees.make_room()
    eviction.clear_hosts(board)
    settled = board.plan.starts.keys() | board.plan.promises.keys()
    if waiting := [request for request in snapshot.requests if request.id not in settled]:
        queueing.admit(board, waiting, guarantees.kept)
    if snapshot.automatic:
        balancing.balance(board)
    return board
