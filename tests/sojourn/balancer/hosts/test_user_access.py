"""Choosing a host for a command that tries only once."""

import asyncio
from types import SimpleNamespace

import pytest

from sojourn.balancer.hosts.user_access import UserAccessCache
from sojourn.balancer.state.registry import Registry
from sojourn.config.schema import Config
from sojourn.model.record import User
from tests.sojourn.balancer.state.test_registry import report, sample


@pytest.mark.parametrize(("reporting", "later_seconds"), [(["h1", "h2"], 0.1), (["h1"], 2.0)])
def test_a_new_balancer_chooses_once_all_hosts_have_reported_or_have_had_time_to(monkeypatch, reporting, later_seconds):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr("sojourn.balancer.hosts.user_access.time", clock)
    registry = Registry(Config(), [])
    access = UserAccessCache(registry, SimpleNamespace(members=SimpleNamespace(hosts=lambda: ["h1", "h2"])))

    def up():
        return [host for host in ("h1", "h2") if registry.is_up(host, clock.monotonic())]

    async def choose():
        choice = asyncio.create_task(access.best_hosts(User(0, 0, (), "root"), up))
        await asyncio.sleep(0)
        clock.monotonic = lambda: later_seconds
        for host in reporting:
            report(registry, host, now=later_seconds)
            registry.observe(host, sample(), later_seconds)
        return await asyncio.wait_for(choice, 30)

    assert asyncio.run(choose()) == reporting
