"""The child of a worker in which packets run, one at a time. To stop a packet is to kill it, with its process group."""

import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from sojourn.packets import commands, frames
from sojourn.packets.frames import Channel, Outcome
from sojourn.system.libc import libc

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
Function = Callable[[bytes], Outcome]


def adopt_orphans() -> None:
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def interpreter(setup: frames.Setup) -> Callable[[bytes], Function]:
    """What makes a function of a `Define`. All that it needs is loaded here, before any fork."""
    if setup.style == "call":
        from sojourn.packets.calls import Caller

        sys.path[:] = dict.fromkeys([*map(os.fsdecode, setup.module_path), *sys.path])
        return Caller
    environment = commands.given_environment()
    if setup.style == "arguments":
        return lambda _: lambda payload: commands.run(payload.split(b"\0"), b"", environment)
    return lambda body: lambda payload: commands.run(body.split(b"\0"), payload, environment)


class Runner:
    """As its worker sees it."""

    def __init__(self, setup: frames.Setup, define: Callable[[bytes], Function], private: list[socket.socket]) -> None:
        """The child does not get the `private` sockets."""
        ours, theirs = socket.socketpair()
        parent, self.pid = os.getpid(), os.fork()
        if not self.pid:
            try:
                _part_from(parent, [ours, *private])
                if setup.style != "call":  # at the time limit it outlives the command, to hand in the output so far
                    signal.signal(signal.SIGTERM, lambda *_: None)
                _serve(Channel(theirs, frames.FRAME_BYTES), define)
            finally:
                os._exit(1)
        with suppress(OSError):  # whichever of the two comes first
            os.setpgid(self.pid, self.pid)
        theirs.close()
        ours.setblocking(False)
        self.channel = Channel(ours, frames.FRAME_BYTES)
        self.body: bytes | None = None  # of the function that it has

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)


def _part_from(parent: int, private: list[socket.socket]) -> None:
    os.setpgid(0, 0)
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for one in private:
        one.close()


def _serve(channel: Channel, define: Callable[[bytes], Function]) -> None:
    pid, function = os.getpid(), define(b"")
    while True:
        message = channel.receive()
        if isinstance(message, frames.Define):
            function = define(message.body)
            continue
        began = time.monotonic()
        outcome = function(message.payload)
        if os.getpid() != pid:  # the packet has forked, and both have returned
            os._exit(0)
        channel.put(frames.Done(message.packet, time.monotonic() - began, outcome.failed, frames.encode(outcome)))
        del outcome, message
        channel.flush()
