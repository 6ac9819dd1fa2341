"""The balancer's answers, with a store in memory and no socket."""

import asyncio
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from sojourn.balancer.service import BalancerService
from sojourn.balancer.storage.sqlite_store import Store, Unwritable
from sojourn.config.reloader import Reloader
from sojourn.errors import SojournError
from sojourn.membership.members import Identity, Member, Members, Role
from sojourn.messages import commands, reports
from sojourn.model.record import User
from sojourn.model.signals import SignalAction, SignalRequest
from sojourn.model.tasks import TaskState
from sojourn.rpc import envelope
from sojourn.rpc.zmq_transport import Origin, Transport
from tests.sojourn.feeds.pools import TASK

FROM_H1 = Origin(Member("h1", Role.MIGRATOR, ""), User(TASK.uid, TASK.uid, (), TASK.user))


@pytest.fixture
def store():
    return Store(None)


@pytest.fixture
def call(tmp_path, store):
    (settings := tmp_path / "sojourn.toml").write_text("version = 1\n")
    transport = Transport(Identity.load_or_make(tmp_path / "key"), Members(tmp_path / "members.toml"))
    router = BalancerService(Reloader(settings), store, transport).routers()[Role.MIGRATOR]
    yield lambda request: envelope.result(request, asyncio.run(router.answer(FROM_H1, envelope.request(0, request))))
    transport.close()


def test_ranks_end_with_a_leader_that_ended_while_the_disk_was_full(call, store):
    rank = replace(TASK, task="k3f9.1", leader=TASK.task)
    call(reports.Heartbeat((TASK, rank)))
    report = reports.Heartbeat((replace(TASK, state=TaskState.EXITED, exit_code=1), rank))
    with patch.object(store, "write", side_effect=Unwritable("Full.")), pytest.raises(SojournError, match="Full"):
        call(report)
    call(report)
    call(report)
    call(commands.SignalJob(rank.job, SignalRequest(1, SignalAction.RESUME)))  # This stores all undelivered requests.
    assert [request.action for request in store.signal_requests().get(rank.task, ())] == [
        SignalAction.CANCEL,
        SignalAction.RESUME,
    ]


def test_a_vacate_says_whether_the_job_was_kept_out_before(call):
    call(reports.Heartbeat((TASK,)))
    assert [call(commands.Vacate(TASK.job, undo)) for undo in (False, False, True, True)] == [False, True, True, False]


def test_the_reply_to_a_heartbeat_names_the_tasks_that_depend_on_the_host(call):
    assert call(reports.Heartbeat((replace(TASK, home="h1"),))).dependants is None
    preempted = replace(TASK, home="h1", state=TaskState.CHECKPOINTED, displaced=True)
    assert call(reports.Heartbeat((preempted,))).dependants.unused.named == (TASK.task,)
