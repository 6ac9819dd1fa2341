"""The balancer's answers, with a store in memory and no socket."""

import asyncio
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from sojourn.balancer.service import Balancer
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
def ask(tmp_path, store):
    (settings := tmp_path / "sojourn.toml").write_text("version = 1\n")
    wire = Transport(Identity.load_or_make(tmp_path / "key"), Members(tmp_path / "members.toml"))
    router = Balancer(Reloader(settings), store, wire).routers()[Role.MIGRATOR]
    yield lambda what: envelope.result(what, asyncio.run(router.answer(FROM_H1, envelope.request(0, what))))
    wire.close()


def test_ranks_end_with_a_leader_that_ended_while_the_disk_was_full(ask, store):
    rank = replace(TASK, task="k3f9.1", leader=TASK.task)
    ask(reports.Heartbeat((TASK, rank)))
    report = reports.Heartbeat((replace(TASK, state=TaskState.EXITED, exit_code=1), rank))
    with patch.object(store, "write", side_effect=Unwritable("Full.")), pytest.raises(SojournError, match="Full"):
        ask(report)
    ask(report)
    ask(report)
    ask(commands.SignalJob(rank.job, SignalRequest(1, SignalAction.RESUME)))  # which stores all that is due
    assert [notice.action for notice in store.notices().get(rank.task, ())] == [
        SignalAction.CANCEL,
        SignalAction.RESUME,
    ]


def test_a_vacate_says_whether_the_job_was_kept_out_before(ask):
    ask(reports.Heartbeat((TASK,)))
    assert [ask(commands.Vacate(TASK.job, undo)) for undo in (False, False, True, True)] == [False, True, True, False]
