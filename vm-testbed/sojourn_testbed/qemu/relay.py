"""Implements `exec` on a guest, by relaying streams, signals and the exit status to and from the guest's agent."""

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
from sojourn.system import descriptors
from sojourn_testbed.base import agent_link, launch, linux
from sojourn_testbed.base.layout import PATH, Layout
from sojourn_testbed.base.processes import GUEST_SECONDS
from sojourn_testbed.qemu import frames
from sojourn_testbed.qemu.frames import AgentConnection, FrameType


def run(layout: Layout, host: str, user: str | None, command: Sequence[str]) -> NoReturn:
    qemu = layout.init_pid(host)
    qemu_pidfd = os.pidfd_open(qemu)
    linux.setns(os.open(f"/proc/{qemu}/ns/net", os.O_RDONLY))
    run_through_agent(_connect(layout, host), qemu_pidfd, host, str(layout.shared), user, command)


def run_through_agent(
    connection: socket.socket, qemu_pidfd: int, host: str, folder: str, user: str | None, command: Sequence[str]
) -> NoReturn:
    """Run a command through the agent, and exit with its status. `qemu_pidfd` becomes readable when QEMU exits."""
    agent, terminals = AgentConnection(connection), [fd for fd in range(3) if os.isatty(fd)]
    request: frames.ExecRequest = {
        "version": frames.VERSION,
        "host": host,
        "user": user,
        "command": list(command),
        "environment": os.environ | {"PWD": folder, "PATH": PATH},
        "umask": os.umask(0),
        "terminals": terminals,
        "size": _window_size(terminals[0]).hex() if terminals else "",
    }
    signal.pthread_sigmask(signal.SIG_BLOCK, launch.FORWARDED_SIGNALS)
    agent.send(FrameType.REQUEST, json.dumps(request).encode())
    input_acks = threading.Semaphore(0)

    def send_input() -> None:
        while data := frames.read_some(0):
            agent.send(FrameType.INPUT, data)
            input_acks.acquire()
        agent.send(FrameType.INPUT)

    def forward_signals() -> None:
        while number := signal.sigwait(launch.FORWARDED_SIGNALS):
            if number == signal.SIGWINCH and terminals:
                agent.send(FrameType.RESIZE, _window_size(terminals[0]))
            else:
                agent.send(FrameType.SIGNAL, bytes([number]))

    def watch_qemu() -> None:
        select.select([qemu_pidfd], [], [])
        connection.shutdown(socket.SHUT_RDWR)  # A guest that has crashed does not close its connections.

    with _raw_terminal(0 in terminals):
        for function in (send_input, forward_signals, watch_qemu):
            threading.Thread(target=_ignoring_os_errors, args=[function], daemon=True).start()
        code = _receive_until_exit(agent, input_acks)
    os._exit(code)


def _connect(layout: Layout, host: str) -> socket.socket:
    """Connect to the guest's agent, waiting for the guest to boot if necessary."""
    deadline = time.monotonic() + GUEST_SECONDS
    while time.monotonic() < deadline:
        layout.init_pid(host)
        with suppress(OSError):
            connection = socket.create_connection((agent_link.INNER_ADDRESS, agent_link.PORT), timeout=5)
            connection.settimeout(None)
            return connection
        time.sleep(0.5)
    raise SojournError(f"{host} has not answered for {GUEST_SECONDS:g} s. See {layout.logs}/{host}-console.log.")


def _receive_until_exit(agent: AgentConnection, input_acks: threading.Semaphore) -> int:
    while True:
        try:
            frame, data = agent.receive()
        except OSError:
            return 128 + signal.SIGKILL  # A command on any crashed host ends with this status.
        if frame == FrameType.EXIT:
            return data[0]
        if frame == FrameType.INPUT_ACK:
            input_acks.release()
            continue
        try:
            descriptors.write(frame, data)
        except OSError:
            return 128 + signal.SIGPIPE


def _ignoring_os_errors(function: Callable[[], None]) -> None:
    with suppress(OSError):  # The connection is dead, which the main thread notices too.
        function()


def _window_size(terminal: int) -> bytes:
    return fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8))


@contextmanager
def _raw_terminal(wanted: bool) -> Iterator[None]:
    """Put the local terminal in raw mode if `wanted`, because the guest's terminal does the echo and line editing."""
    modes = termios.tcgetattr(0) if wanted else None
    if modes:
        tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        if modes:
            with suppress(termios.error):  # The terminal has hung up.
                termios.tcsetattr(0, termios.TCSADRAIN, modes)
