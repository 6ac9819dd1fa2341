"""Made-up hosts, tasks and moves for tests of the feeds."""

from msgspec.structs import replace

from sojourn.model.hosts import HostInfo, HostState
from sojourn.model.moves import MoveInfo, MoveOutcome
from sojourn.model.tasks import TaskInfo, TaskState
from sojourn.text import GIB

TASK = TaskInfo("k3f9.0", "k3f9", None, "ada", 1000, "h1", TaskState.RUNNING, ("spin",), "10.201.0.2", 1, 0.0)


def host(name, load=1.0, owner_load=0.25, state=HostState.UP):
    return HostInfo(name, state, 1, 4.0, load, owner_load, 16 * GIB, 8 * GIB)


def task(number, **fields):
    return replace(TASK, task=f"t{number}.0", job=f"t{number}", **fields)


def move(number, source, destination, outcome=MoveOutcome.MOVED):
    return MoveInfo(f"{number:012x}", TASK.task, source, destination, outcome, float(number), number)
