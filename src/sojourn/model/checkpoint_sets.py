"""Which of its checkpoints a job can go on from. Pure."""

from collections.abc import Sequence

from sojourn.errors import ErrorKind, SojournError
from sojourn.model.tasks import Checkpoint, TaskInfo, TaskState


def newest_whole(tasks: Sequence[TaskInfo], number: int | None) -> list[tuple[TaskInfo, Checkpoint]]:
    """The newest that was taken of all the tasks that had not ended by then, or else the one of that number."""
    for task in tasks:
        if not task.is_inactive:
            rule = "it cannot still be running" if task.state is TaskState.UNKNOWN else "it has stopped or ended"
            raise SojournError(f"{task.task} is {task.state}. It can be restored only once {rule}.", ErrorKind.REFUSED)
    taken = {checkpoint.number: checkpoint.taken_at for task in tasks for checkpoint in task.checkpoints}
    for candidate in sorted(taken, reverse=True) if number is None else [number] * (number in taken):
        plans = [(task, one) for task in tasks for one in task.checkpoints if one.number == candidate]
        saved = {task.task for task, _ in plans}
        missed = [task for task in tasks if task.task not in saved and task.started_at < taken[candidate]]
        if number or all(task.state is TaskState.EXITED and (task.ended_at or 0) < taken[candidate] for task in missed):
            return plans
    which = "checkpoint of all its tasks" if taken and not number else f"checkpoint {number or ''}".strip()
    raise SojournError(f"{tasks[0].job} has no {which}. `sojourn show` lists what it has.", ErrorKind.REFUSED)
