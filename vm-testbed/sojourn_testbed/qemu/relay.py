"""`exec` on a guest: carries streams, signals and the exit status between this process and the guest's agent."""

import fcntl
import json
import os
import select
import signal
import socket
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

from sojourn.errors import SojournError
from sojourn_testbed.base import agent_link, launch, linux
from sojourn_testbed.base.layout import PATH, Layout
from sojourn_testbed.base.processes import GUEST_SECONDS
from sojourn_testbed.qemu import frames
from sojourn_testbed.qemu.frames import Frame, Line


def run(layout: Layout, host: str, user: str | None, command: Sequence[str]) -> NoReturn:
    qemu = layout.init_pid(host)
    power = os.pidfd_open(qemu)
    linux.setns(os.open(f"/proc/{qemu}/ns/net", os.O_RDONLY))
    carry(_connect(layout, host), power, host, str(layout.shared), user, command)


def carry(
    connection: socket.socket, power: int, host: str, folder: str, user: str | None, command: Sequence[str]
) -> NoReturn:
    """`power` becomes readable when the guest is gone."""
    line, terminals = Line(connection), [fd for fd in range(3) if os.isatty(fd)]
    request: frames.Request = {
        "version": frames.VERSION,
        "host": host,
        "user": user,
        "command": list(command),
        "environment": os.environ | {"PWD": folder, "PATH": PATH},
        "umask": os.umask(0),
        "terminals": terminals,
        "size": _size(terminals[0]).hex() if terminals else "",
    }
    signal.pthread_sigmask(signal.SIG_BLOCK, launch.PASSED_ON)
    line.send(Frame.REQUEST, json.dumps(request).encode())
    taken = threading.Semaphore(0)

    def feed() -> None:
        while data := frames.read_some(0):
            line.send(Frame.INPUT, data)
            taken.acquire()
        line.send(Frame.INPUT)

    def pass_signals() -> None:
        while number := signal.sigwait(launch.PASSED_ON):
            if number == signal.SIGWINCH and terminals:
                line.send(Frame.RESIZE, _size(terminals[0]))
            else:
                line.send(Frame.SIGNAL, bytes([number]))

    def watch_power() -> None:
        select.select([power], [], [])
        connection.shutdown(socket.SHUT_RDWR)  # a guest that has lost its power closes nothing

    with _raw(0 in terminals):
        for work in (feed, pass_signals, watch_power):
            threading.Thread(target=_quietly, args=[work], daemon=True).start()
        code = _attend(line, taken)
    os._exit(code)


def _connect(layout: Layout, host: str) -> socket.socket:
    """Waits for a guest that is booting."""
    deadline = time.monotonic() + GUEST_SECONDS
    while time.monotonic() < deadline:
        layout.init_pid(host)
        with suppress(OSError):
            connection = socket.create_connection((agent_link.INNER_ADDRESS, agent_link.PORT), timeout=5)
            connection.settimeout(None)
            return connection
        time.sleep(0.5)
    raise SojournError(f"{host} has not answered for {GUEST_SECONDS:g} s. See {layout.logs}/{host}-console.log.")


def _attend(line: Line, taken: threading.Semaphore) -> int:
    while True:
        try:
            frame, data = line.receive()
        except OSError:
            return 128 + signal.SIGKILL  # as on any host that crashes
        if frame == Frame.EXIT:
            return data[0]
        if frame == Frame.TAKEN:
            taken.release()
            continue
        try:
            frames.write_all(frame, data)
        except OSError:
            return 128 + signal.SIGPIPE


def _quietly(work: Callable[[], None]) -> None:
    with suppress(OSError):  # the line is dead, which the main thread finds too
        work()


def _size(terminal: int) -> bytes:
    return fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8))


@contextmanager
def _raw(wanted: bool) -> Iterator[None]:
    """The guest's terminal does the echoing and the editing."""
    modes = termios.tcgetattr(0) if wanted else None
    if modes:
        tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        if modes:
            with suppress(termios.error):  # it has hung up
                termios.tcsetattr(0, termios.TCSADRAIN, modes)
