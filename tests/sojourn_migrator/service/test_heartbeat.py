"""A passing failure must not end the heartbeats."""

import asyncio
import errno
from types import SimpleNamespace
from unittest.mock import MagicMock

from sojourn.background import wait_event
from sojourn.model.moves import MoveInfo
from sojourn_migrator.cluster.heartbeat_queue import HeartbeatQueue
from sojourn_migrator.service.heartbeat import HeartbeatSender
from sojourn_migrator.storage.journal import Journal


def test_heartbeats_go_on_after_a_failure_on_this_host(tmp_path, caplog):
    async def scenario():
        tasks, delivered = MagicMock(changed=asyncio.Event()), asyncio.Event()
        queue = HeartbeatQueue(tasks, Journal(tmp_path, MoveInfo))
        outgoing = SimpleNamespace(context=SimpleNamespace(tasks=tasks, transport=None, heartbeat=queue))
        sender = HeartbeatSender(outgoing, None, None, None)
        failures = [OSError(errno.EMFILE, "Too many open files")]

        async def report():
            if failures:
                raise failures.pop()
            delivered.set()

        sender._report = report
        running = asyncio.create_task(sender.run())
        assert await wait_event(delivered, 5)
        running.cancel()

    asyncio.run(scenario())
    assert "Too many open files" in caplog.text
