"""Sends readiness and watchdog messages to systemd, as sd_notify(3) does. The unit files are in `units/`."""

import asyncio
import faulthandler
import os
import signal
import socket
from contextlib import suppress

_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
_PINGS_PER_PERIOD = 4
saved_variables: dict[str, str] = {}  # systemd's variables, which are empty unless systemd started the daemon.


def take_variables() -> None:
    """Move systemd's variables out of the environment, so that the daemon's children do not pose as the service."""
    saved_variables.update({name: os.environ.pop(name) for name in _VARIABLES if name in os.environ})


def report_ready() -> None:
    _notify(b"READY=1")


async def ping_watchdog() -> None:
    """Ping systemd's watchdog for as long as the event loop runs.

    If the loop hangs, systemd sends SIGUSR2, which logs the daemon's stack and ends the daemon.
    """
    if (microseconds := saved_variables.get("WATCHDOG_USEC", "")).isdigit():
        faulthandler.register(signal.SIGUSR2, chain=True)
        while True:
            _notify(b"WATCHDOG=1")
            await asyncio.sleep(int(microseconds) / 1e6 / _PINGS_PER_PERIOD)


def _notify(message: bytes) -> None:
    if address := saved_variables.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.settimeout(5)
            manager.sendto(message, f"\0{address[1:]}" if address.startswith("@") else address)
