"""The inspection of a task can hang, for example on a shared file system that is down."""

import asyncio
import threading
from unittest.mock import Mock

import pytest

from sojourn.errors import SojournError
from sojourn_migrator.dump import dumper
from sojourn_migrator.tasks.vacate_deadline import VacateDeadline


def test_the_error_names_what_was_waited_for(monkeypatch):
    share_is_back = threading.Event()
    monkeypatch.setattr(dumper, "_INSPECT_SECONDS", 0.01)
    monkeypatch.setattr(dumper, "_disk_use", lambda *_: share_is_back.wait(10))

    async def scenario():
        try:
            await dumper.Dumper(Mock(id="k3f9.0"), "h1", VacateDeadline(), move_locks=False).sizes(Mock())
        finally:
            share_is_back.set()

    with pytest.raises(SojournError, match=r"The inspection of k3f9\.0's own files did not finish within 0\.01 s"):
        asyncio.run(scenario())
