"""`sojourn top`: the keys and the screen. What it shows is in `overview`."""

import os
import select
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click
import msgspec

from sojourn.cli.feed import editions
from sojourn.client.connection import Client
from sojourn.errors import SojournError
from sojourn.feeds.client_state import ClientState
from sojourn.feeds.history import Loads
from sojourn.messages import commands

_LOOK_SECONDS, _STALE_SECONDS = 0.25, 5.0
_QUITS = b"qQ\x03\x04"
_WIDTH_OF_A_PIPE, _CHART_SECONDS = 120, 600.0


@click.command()
def top() -> None:
    """Watch hosts, tasks, moves and decisions. Press q to end it; into a pipe it prints one picture.

    \b
        sojourn top | mail -s "The pool" root
    """
    from rich.console import Console  # slow to load
    from rich.live import Live

    from sojourn.cli.top_view import overview

    feed, picture, lock = editions(), ClientState(), threading.Lock()
    heard_at, changed, client, loads = 0.0, True, Client(), None

    def take(edition: tuple[bytes, ...] | SojournError) -> None:
        nonlocal heard_at, changed, loads
        if not isinstance(edition, SojournError):
            with suppress(SojournError):
                loads = msgspec.json.decode(client.call(commands.ReadLoads(_CHART_SECONDS)), type=Loads)
            with lock:
                for data in edition:
                    picture.take(data)
                heard_at, changed = time.monotonic(), True

    def follow() -> None:
        for edition in feed:
            take(edition)

    take(next(feed))
    is_terminal = sys.stdout.isatty()
    console = Console(force_terminal=is_terminal, width=None if is_terminal else _WIDTH_OF_A_PIPE)
    if not (is_terminal and sys.stdin.isatty()) or console.is_dumb_terminal:  # where `Live` would draw nothing
        console.print(overview(picture, console.width, None, None, loads))
        return
    threading.Thread(target=follow, daemon=True).start()
    shown = None
    with _keys(), Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            with lock:
                age = time.monotonic() - heard_at
                stale_seconds = int(age) if age > _STALE_SECONDS else None
                if changed or shown != (console.size, stale_seconds):
                    changed, shown = False, (console.size, stale_seconds)
                    live.update(overview(picture, console.width, console.height, stale_seconds, loads), refresh=True)
            if select.select([0], [], [], _LOOK_SECONDS)[0] and set(os.read(0, 64) or _QUITS) & set(_QUITS):
                return


@contextmanager
def _keys() -> Iterator[None]:
    """Each as it is typed, ^C too, so that the terminal is always put back."""
    before, modes = termios.tcgetattr(0), termios.tcgetattr(0)
    modes[tty.LFLAG] &= ~(termios.ECHO | termios.ICANON | termios.ISIG)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    termios.tcsetattr(0, termios.TCSADRAIN, modes)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSAFLUSH, before)
