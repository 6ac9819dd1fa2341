"""Starts processes by forking one that has their code loaded, because starting Python takes a tenth of a second."""

import asyncio
import gc
import os
import signal
import socket
import subprocess
import sys

import msgspec

from sojourn.rpc import envelope


class ForkServer:
    """The migrator's handle on a fork server. The server's module calls `fork_for_each_request`."""

    def __init__(self, module: str, *arguments: str) -> None:
        self._command = [sys.executable, "-I", "-m", module, *arguments]
        self._process: subprocess.Popen[bytes] | None = None
        self._requests: socket.socket | None = None

    def ensure_running(self) -> socket.socket:
        """Start the fork server unless it is running, and return the socket on which it takes requests."""
        if self._requests is None or self._process is None or self._process.poll() is not None:
            if self._requests:
                self._requests.close()
            self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            self._requests.setblocking(False)
            with theirs:
                self._process = subprocess.Popen(self._command, stdin=theirs.fileno(), env={}, cwd="/")
        return self._requests

    def close(self) -> None:
        """Let the fork server exit once it has served the requests so far. The next request starts another."""
        if self._requests:
            self._requests.close()
        self._requests = self._process = None

    def fork(self, standard_input: socket.socket) -> None:
        """Start a process, and close the caller's copy of the socket that is to be its standard input."""
        with standard_input:
            socket.send_fds(self.ensure_running(), [b"+"], [standard_input.fileno()])


def fork_for_each_request() -> bool:
    """Fork for each request. Return True in a child, and False in the fork server once the migrator is gone."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    for kind in (envelope.RequestEnvelope, *envelope.Call.__subclasses__()):
        msgspec.msgpack.Decoder(kind)  # msgspec keeps its analysis of a type with that type.
    asyncio.run(asyncio.to_thread(int))  # asyncio loads some of its code only when it is first used.
    gc.freeze()
    with socket.socket(fileno=os.dup(0)) as requests:
        while fds := socket.recv_fds(requests, 1, 1)[1]:
            try:
                if os.fork() == 0:
                    os.dup2(fds[0], 0)
                    return True
            except OSError:
                pass  # The migrator sees the connection close.
            finally:
                os.close(fds[0])
    return False
