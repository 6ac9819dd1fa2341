"""Notices that etcd does not compact its history. etcd does not tell its settings, so this looks at their effect."""

import asyncio
import logging
from contextlib import suppress

from sojourn.balancer.storage.etcd_client import EtcdClient
from sojourn.config import schema
from sojourn.errors import SojournError

log = logging.getLogger(__name__)
_REMEDY = "Start each etcd server with --auto-compaction-retention 1, or the database grows until it is full."
_MOST_REVISIONS = 100_000  # A compaction by hand, long ago, must not hide that none has followed.
_REQUEST_SECONDS, _CHECK_SECONDS = 5.0, 6 * 3600.0


async def problem(etcd: EtcdClient) -> str | None:
    oldest = max(1, await etcd.revision() - _MOST_REVISIONS)
    if not await etcd.has_revision(oldest):
        return None
    found = "has never compacted its history" if oldest == 1 else f"keeps over {_MOST_REVISIONS:,} old revisions"
    return f"etcd {found}. {_REMEDY} If that is set already, the first compaction comes an hour after etcd's start."


async def watch(settings: schema.EtcdSection) -> None:
    etcd = EtcdClient(settings, _REQUEST_SECONDS)
    while True:
        with suppress(SojournError):  # The election and the store report an etcd that fails.
            if found := await problem(etcd):
                log.warning("%s", found)
        await asyncio.sleep(_CHECK_SECONDS)
