"""Runs as root inside a guest, and starts the commands that `exec` asks for, with a process for each connection."""

import fcntl
import json
import os
import queue
import select
import signal
import socket
import termios
import threading
from contextlib import suppress
from typing import NoReturn

from sojourn.errors import SojournError
from sojourn.system import descriptors
from sojourn_testbed.base import agent_link, launch
from sojourn_testbed.qemu import frames
from sojourn_testbed.qemu.frames import AgentConnection, FrameType

# How often to read after the command has exited. This drains a pipe or a terminal, but ends even if a child of the
# command keeps writing.
_FINAL_READS = 32


class _Command:
    def __init__(self, connection: AgentConnection, request: frames.ExecRequest) -> None:
        self._connection, self._input = connection, queue.SimpleQueue[bytes]()
        terminals = request["terminals"]
        self._master, slave = os.openpty() if terminals else (-1, -1)
        if terminals:
            self._resize(bytes.fromhex(request["size"]))
            if 0 not in terminals:  # The caller's terminal is not made raw, so it adds the carriage returns itself.
                modes = termios.tcgetattr(slave)
                modes[1] &= ~termios.OPOST
                termios.tcsetattr(slave, termios.TCSANOW, modes)
        ends = [(self._master, slave) if fd in terminals else os.pipe()[:: 1 if fd else -1] for fd in range(3)]
        self._ours, theirs = zip(*ends, strict=True)
        self._pid = os.fork()
        if not self._pid:
            launch.exit_on_error(lambda: _become_command(request, theirs))
        self._pidfd = os.pidfd_open(self._pid)
        for fd in set(theirs):
            os.close(fd)
        # If output and errors both go to the terminal, they are one stream. If neither does, the terminal still echoes.
        self._outputs = {self._master: FrameType.INPUT} if terminals else {}
        self._outputs |= {self._ours[frame]: frame for frame in (FrameType.ERRORS, FrameType.OUTPUT)}

    def supervise(self) -> None:
        (listener := threading.Thread(target=self._handle_frames, daemon=True)).start()
        threading.Thread(target=self._write_input, daemon=True).start()
        while self._pidfd not in (ready := select.select([self._pidfd, *self._outputs], [], [])[0]):
            self._forward_output(ready)
        for _ in range(_FINAL_READS):
            self._forward_output(select.select(self._outputs, [], [], 0)[0])
        self._connection.send(FrameType.EXIT, bytes([launch.exit_code(os.waitpid(self._pid, 0)[1])]))
        listener.join()  # Closing first, with input still in flight, would reset the connection and lose output.

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfd, number)

    def _forward_output(self, ready: list[int]) -> None:
        for fd in ready:
            if data := frames.read_some(fd):
                self._connection.send(self._outputs[fd], data)
            else:
                del self._outputs[fd]

    def _handle_frames(self) -> None:
        with suppress(OSError):
            while True:
                match self._connection.receive():
                    case FrameType.INPUT, data:
                        self._input.put(data)
                    case FrameType.SIGNAL, data:
                        self.signal(data[0])
                    case FrameType.RESIZE, data:
                        self._resize(data)
        self.signal(signal.SIGKILL)  # The connection closed, so `exec` was killed.

    def _write_input(self) -> None:
        with suppress(OSError):
            while data := self._input.get():
                descriptors.write(self._ours[0], data)
                self._connection.send(FrameType.INPUT_ACK)
            if self._ours[0] != self._master:
                os.close(self._ours[0])

    def _resize(self, size: bytes) -> None:
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, size)


def _become_command(request: frames.ExecRequest, streams: tuple[int, ...]) -> NoReturn:
    os.setsid()
    for fd, stream in enumerate(streams):
        os.dup2(stream, fd)
    if request["version"] != frames.VERSION:
        raise SojournError("This testbed was started by another version of Sojourn. Take it down and up again.")
    for fd in request["terminals"][:1]:
        fcntl.ioctl(fd, termios.TIOCSCTTY, 0)
    os.chdir(request["environment"]["PWD"])
    os.umask(request["umask"])
    account = launch.become_user(request["user"], request["host"]) if request["user"] else {}
    launch.execute(request["command"], request["environment"] | account, request["host"])


def serve(connection: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    client = AgentConnection(connection)
    command = _Command(client, json.loads(client.receive()[1]))
    try:
        command.supervise()
    except OSError:
        command.signal(signal.SIGKILL)


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.create_server((agent_link.INNER_ADDRESS, agent_link.PORT))
    while True:
        connection, (address, _) = listener.accept()
        with connection:
            if address == agent_link.OUTER_ADDRESS and not os.fork():  # Refuse connections from the guest's own users.
                listener.close()
                with suppress(OSError):
                    serve(connection)
                os._exit(0)


if __name__ == "__main__":
    main()
