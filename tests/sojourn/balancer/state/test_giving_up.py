"""Which hosts the balancer must hear before it gives up a task of a forgotten host."""

import pytest
from msgspec.structs import replace

from sojourn.balancer.state import giving_up
from sojourn.balancer.state.leases import Leases
from sojourn.balancer.state.registry import Registry
from sojourn.config.schema import Config
from sojourn.errors import SojournError
from sojourn.messages.reports import Heartbeat, RestoreClaim
from sojourn.model.hosts import Contact
from sojourn.model.tasks import TaskInfo, TaskState

TERM, NOW = 7, 1000.0
TASK = TaskInfo("k3f9.0", "k3f9", None, "ada", 1000, "h1", TaskState.RUNNING, ("spin",), "10.201.0.2", 5, 0.0)
POOL = giving_up.Pool(["h2", "h3", "h4"], gone={"h1"}, rejoined=set(), all_have_heard=True)


def hear(registry, host, at, *tasks, **fields):
    registry.report(host, Heartbeat(tasks, **{"contact": Contact(TERM, at - 1), **fields}), at, at)


def heard(last_heard, task=TASK):
    registry = Registry(Config(), [task], term=TERM)
    for host, at in last_heard.items():
        hear(registry, host, at)
    return registry


def awaited(registry):
    return giving_up.awaited_hosts(registry, registry.tasks[TASK.task], "h1", POOL, NOW)


@pytest.mark.parametrize(
    ("last_heard", "expected"),
    [
        ({"h1": 500, "h2": 503, "h3": NOW, "h4": NOW}, {"h2"}),
        ({"h1": 500, "h2": 100, "h3": 900}, set()),  # These were switched off earlier and later, and h4 long ago.
        ({"h1": 500, "h2": 509, "h3": 518, "h4": 540}, {"h2", "h3"}),  # The task can have moved twice.
        ({"h2": 100, "h3": NOW}, {"h4"}),  # This balancer has heard neither h1 nor h4.
    ],
)
def test_only_hosts_that_fell_silent_with_the_forgotten_one_are_awaited(last_heard, expected):
    assert awaited(heard(last_heard)) == expected


def test_a_host_that_got_no_replies_counts_from_its_last_reply():
    registry = heard({"h2": 100, "h3": 50, "h4": NOW})
    hear(registry, "h1", 500, TASK, contact=Contact(TERM, 98))
    assert awaited(registry) == {"h2"}


def test_the_destination_of_a_move_that_was_still_cleaning_up_is_awaited():
    registry = heard({"h2": 100, "h3": 100, "h4": NOW})
    hear(registry, "h1", 500, reserved=(TASK.task,), destinations={TASK.task: "h3"})
    assert awaited(registry) == {"h3"}


def test_a_restore_to_another_host_is_awaited_before_that_host_has_reported_it():
    registry = heard({"h1": 500, "h2": NOW, "h3": NOW, "h4": NOW}, replace(TASK, state=TaskState.CHECKPOINTED))
    assert awaited(registry) == set()
    registry.claims.grant(RestoreClaim("0" * 12, TASK.task, TASK.epoch, "h2"))
    assert awaited(registry) == {"h2"}


def test_no_restore_is_granted_to_a_forgotten_host():
    registry = heard({}, replace(TASK, state=TaskState.LOST))
    with pytest.raises(SojournError, match="h1 was forgotten"):
        registry.claims.grant(RestoreClaim("0" * 12, TASK.task, TASK.epoch, "h1"), POOL.gone)
    assert registry.claims == {}


def test_a_handover_that_a_rejoined_host_does_not_know_is_given_up():
    doubt = replace(TASK, host="h2", state=TaskState.UNKNOWN, destination="h1")
    registry, pool = heard({"h1": NOW}, doubt), giving_up.Pool(["h1", "h2"], set(), {"h1"}, all_have_heard=True)
    hear(registry, "h2", NOW, doubt)
    assert list(giving_up.due(registry, Leases(registry), pool, NOW)) == []
    hear(registry, "h2", NOW, doubt, unknown_moves=(TASK.task,))
    assert list(giving_up.due(registry, Leases(registry), pool, NOW)) == [(doubt, giving_up.forgotten_reason("h1"))]
