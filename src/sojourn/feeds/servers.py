"""Starts the feeds that the configuration enables. If a port is taken, only that feed waits for it."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from sojourn.background import spawn
from sojourn.config.schema import FeedsSection
from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.feeds.event_log import EventLog
from sojourn.feeds.web import WebServer
from sojourn.feeds.zeromq_feed import Publisher
from sojourn.membership.members import Identity

log = logging.getLogger(__name__)
_RETRY_SECONDS = 5.0
_SHORTEST_TOKEN, _LONGEST_TOKEN = 16, 1024


class FeedServers:
    """Starts the HTTP server and the ZeroMQ feed once the balancer leads."""

    def __init__(self, config: FeedsSection, identity: Identity) -> None:
        """Read the token now, so that a standby finds a bad token file when it starts and not when it takes over."""
        self._config, self._identity = config, identity
        self._token = _read_token(Path(config.token_file)) if config.token_file else None

    def open(self, events: EventLog) -> None:
        logging.getLogger("aiohttp").setLevel(logging.CRITICAL)  # aiohttp logs a traceback for each malformed request.
        if endpoint := self._config.http_address:
            spawn(_listen("dashboard", WebServer(events, self._token).listen, *endpoint))
        if endpoint := self._config.zeromq_address:
            spawn(_listen("ZeroMQ feed", Publisher(events, self._identity, self._config.keys).listen, *endpoint))


async def _listen(name: str, listen: Callable[[str, int], Awaitable[int]], address: str, port: int) -> None:
    complained = False
    while True:
        try:
            await listen(address, port)
        except OSError as error:
            if not complained:
                cause = os.strerror(error.errno) if error.errno else error
                log.error("The %s cannot listen on port %d of %s, and keeps trying: %s.", name, port, address, cause)
            complained = True
            await asyncio.sleep(_RETRY_SECONDS)
        else:
            log.info("The %s is on port %d of %s.", name, port, address)
            return


def _read_token(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            token = file.read(2 * _LONGEST_TOKEN).removeprefix(b"\xef\xbb\xbf").strip()
    except OSError as error:
        raise SojournError(f"feeds.token_file cannot be read: {explain(error)}.", ErrorKind.USAGE) from None
    if not (_SHORTEST_TOKEN <= len(token) <= _LONGEST_TOKEN and all(32 < byte < 127 for byte in token)):
        problem = f"{path} must hold one word of {_SHORTEST_TOKEN} to {_LONGEST_TOKEN} ASCII characters."
        raise SojournError(f"{problem} Make it with `openssl rand -hex 32`.", ErrorKind.USAGE)
    return token
