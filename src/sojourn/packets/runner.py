"""The runner: the child of a worker in which packets run, one at a time.

To stop a packet, the worker kills the runner's process group.
"""

import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from sojourn.packets import commands, frames
from sojourn.packets.frames import Channel, PacketResult
from sojourn.system.libc import libc

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
Function = Callable[[bytes], PacketResult]


def become_subreaper() -> None:
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def function_loader(setup: frames.Setup) -> Callable[[bytes], Function]:
    """Return a loader that turns the body of a `DefineFunction` into a function.

    Everything that the loader needs is imported here, before any fork.
    """
    if setup.style == "call":
        from sojourn.packets.calls import Caller

        sys.path[:] = dict.fromkeys([*map(os.fsdecode, setup.module_path), *sys.path])
        return Caller
    environment = commands.initial_environment()
    if setup.style == "arguments":
        return lambda _: lambda payload: commands.run(payload.split(b"\0"), b"", environment)
    return lambda body: lambda payload: commands.run(body.split(b"\0"), payload, environment)


class Runner:
    """Forks a runner process, and gives the worker a channel to it."""

    def __init__(self, setup: frames.Setup, load: Callable[[bytes], Function], private: list[socket.socket]) -> None:
        """Fork the child, which closes its copies of the `private` sockets."""
        ours, theirs = socket.socketpair()
        parent, self.pid = os.getpid(), os.fork()
        if not self.pid:
            try:
                _set_up_child(parent, [ours, *private])
                # Survive the time limit's SIGTERM, in order to report the command's output so far.
                if setup.style != "call":
                    signal.signal(signal.SIGTERM, lambda *_: None)
                _serve(Channel(theirs, frames.FRAME_BYTES), load)
            finally:
                os._exit(1)
        with suppress(OSError):  # Parent and child both set the process group, because either may run first.
            os.setpgid(self.pid, self.pid)
        theirs.close()
        ours.setblocking(False)
        self.channel = Channel(ours, frames.FRAME_BYTES)
        self.body: bytes | None = None  # the body of the function that the child has loaded

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)


def _set_up_child(parent: int, private: list[socket.socket]) -> None:
    os.setpgid(0, 0)
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for sock in private:
        sock.close()


def _serve(channel: Channel, load: Callable[[bytes], Function]) -> None:
    pid, function = os.getpid(), load(b"")
    while True:
        message = channel.receive()
        if isinstance(message, frames.DefineFunction):
            function = load(message.body)
            continue
        began = time.monotonic()
        outcome = function(message.payload)
        if os.getpid() != pid:  # The packet forked, and its child has returned here too.
            os._exit(0)
        channel.put(frames.PacketDone(message.packet, time.monotonic() - began, outcome.failed, frames.encode(outcome)))
        del outcome, message
        channel.flush()
