"""What a daemon tells systemd, if that has started it, as sd_notify(3) does. The unit files are in `units/`."""

import asyncio
import faulthandler
import os
import signal
import socket
from contextlib import suppress

_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
_PINGS_PER_PERIOD = 4
given: dict[str, str] = {}


def take_variables() -> None:
    """Out of the environment, since the daemon's children are not the service."""
    given.update({name: os.environ.pop(name) for name in _VARIABLES if name in os.environ})


def report_ready() -> None:
    _tell(b"READY=1")


async def keep_watchdog_quiet() -> None:
    """For as long as the event loop turns. If it hangs, the watchdog's signal logs where, and ends the daemon."""
    if (microseconds := given.get("WATCHDOG_USEC", "")).isdigit():
        faulthandler.register(signal.SIGUSR2, chain=True)
        while True:
            _tell(b"WATCHDOG=1")
            await asyncio.sleep(int(microseconds) / 1e6 / _PINGS_PER_PERIOD)


def _tell(news: bytes) -> None:
    if address := given.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.settimeout(5)
            manager.sendto(news, f"\0{address[1:]}" if address.startswith("@") else address)
