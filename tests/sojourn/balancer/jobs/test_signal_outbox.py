"""Notices on their way to tasks."""

import asyncio
import time
from types import SimpleNamespace

from sojourn.balancer.jobs.signal_outbox import Post
from sojourn.balancer.state.registry import SILENCE_SECONDS, Registry
from sojourn.balancer.storage.sqlite_store import Store
from sojourn.config.schema import Config
from sojourn.errors import Kind, SojournError
from sojourn.messages.commands import Delivery
from sojourn.messages.reports import Report
from sojourn.model.signals import Notice, Verb
from tests.sojourn.feeds.pools import TASK


def test_a_task_that_is_withdrawn_while_its_notice_is_on_the_way_is_not_waited_for():
    registry = Registry(Config(), [])
    registry.report("h1", Report((TASK,)), time.monotonic(), time.time())

    async def ask_migrator(*_):
        registry.drop(TASK.task)
        raise SojournError("", Kind.ELSEWHERE)

    post = Post(registry, Store(None), SimpleNamespace(ask_migrator=ask_migrator), 1)
    assert asyncio.run(post.notify([TASK], Notice(1, Verb.CANCEL), whole_job=True)) == Delivery()


def test_a_new_balancer_gives_a_host_time_to_report_before_it_calls_it_silent(monkeypatch):
    clock, registry = SimpleNamespace(time=time.time), Registry(Config(), [TASK])
    registry.began_at = 100.0
    monkeypatch.setattr("sojourn.balancer.jobs.signal_outbox.time", clock)
    post, notice = Post(registry, Store(None), None, 1), Notice(1, Verb.CANCEL)
    clock.monotonic = lambda: 100.0 + SILENCE_SECONDS - 0.1
    assert asyncio.run(post.notify([TASK], notice, whole_job=True)) == Delivery(waiting=1)
    clock.monotonic = lambda: 100.0 + SILENCE_SECONDS
    assert asyncio.run(post.notify([TASK], notice, whole_job=True)) == Delivery(silent_hosts=("h1",))
