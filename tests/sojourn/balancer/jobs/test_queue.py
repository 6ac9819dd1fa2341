"""The requests that the queue makes for waiting tasks."""

from msgspec.structs import replace

from sojourn.balancer.jobs.queue import Queue
from sojourn.balancer.state.registry import Registry
from sojourn.balancer.storage.sqlite_store import Store
from sojourn.config.schema import Config
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.tasks import TaskState
from tests.sojourn.feeds.pools import TASK


def test_a_restore_has_the_tasks_home_and_stays_on_a_host_that_the_task_wrote_on():
    saved = replace(TASK, state=TaskState.CHECKPOINTED, displaced=True, home="h2")
    wrote = replace(saved, reasons=(Reason(ReasonCode.WROTE_ON_HOST, "It has written /etc/motd."),))
    for task, hosts in ((saved, None), (wrote, {TASK.host})):
        ((restored,),) = (request.tasks for request in Queue(Registry(Config(), [task]), Store(None)).requests(()))
        assert (restored.home, restored.hosts) == ("h2", hosts)
