"""The delivery of signal requests to tasks."""

import asyncio
import time
from types import SimpleNamespace

from sojourn.balancer.jobs.signal_outbox import SignalOutbox
from sojourn.balancer.state.registry import SILENCE_SECONDS, Registry
from sojourn.balancer.storage.sqlite_store import Store
from sojourn.config.schema import Config
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages.commands import Delivery
from sojourn.messages.reports import Heartbeat
from sojourn.model.signals import SignalAction, SignalRequest
from tests.sojourn.feeds.pools import TASK


def test_a_task_that_is_withdrawn_during_a_delivery_is_not_waited_for():
    registry = Registry(Config(), [])
    registry.report("h1", Heartbeat((TASK,)), time.monotonic(), time.time())

    async def ask_migrator(*_):
        registry.drop(TASK.task)
        raise SojournError("", ErrorKind.ELSEWHERE)

    outbox = SignalOutbox(registry, Store(None), SimpleNamespace(ask_migrator=ask_migrator), 1)
    assert asyncio.run(outbox.submit([TASK], SignalRequest(1, SignalAction.CANCEL), whole_job=True)) == Delivery()


def test_a_new_balancer_gives_a_host_time_to_report_before_it_calls_it_silent(monkeypatch):
    clock, registry = SimpleNamespace(time=time.time), Registry(Config(), [TASK], began_at=100.0)
    monkeypatch.setattr("sojourn.balancer.jobs.signal_outbox.time", clock)
    outbox, request = SignalOutbox(registry, Store(None), None, 1), SignalRequest(1, SignalAction.CANCEL)
    clock.monotonic = lambda: 100.0 + SILENCE_SECONDS - 0.1
    assert asyncio.run(outbox.submit([TASK], request, whole_job=True)) == Delivery(waiting=1)
    clock.monotonic = lambda: 100.0 + SILENCE_SECONDS
    assert asyncio.run(outbox.submit([TASK], request, whole_job=True)) == Delivery(silent_hosts=("h1",))
