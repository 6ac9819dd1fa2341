"""What a host may tell the balancer of a task."""

import asyncio

from sojourn.model.record import User
from sojourn.model.tasks import TaskSpec
from sojourn_migrator.storage.journal import Journal
from sojourn_migrator.tasks.task import Task, TaskRecord


def test_a_cancel_takes_restart_away_only_once_it_is_on_disk(tmp_path):
    """Without `restart`, a lapsed lease makes the task lost, and the balancer then drops the cancel that it keeps."""
    spec = TaskSpec("k3f9.0", None, User(1000, 1000, (), "ada"), (), "10.201.0.2/16", 0.0, restart=True)

    async def scenario():
        task = Task(Journal(tmp_path, TaskRecord).entry("pod"), TaskRecord(spec, "pod", 1), None)
        writing = asyncio.create_task(task.amend(kill_at=1.0))
        await asyncio.sleep(0)
        assert (task.wants_restart, task.may_want_restart) == (False, True)
        await writing
        assert not task.may_want_restart

    asyncio.run(scenario())
