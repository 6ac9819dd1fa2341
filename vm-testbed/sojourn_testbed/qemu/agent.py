"""Runs inside a guest, as root, and starts the commands that `exec` asks for: a process for each connection."""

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
from sojourn_testbed.base import agent_link, launch
from sojourn_testbed.qemu import frames
from sojourn_testbed.qemu.frames import Frame, Line

_LAST_READS = 32  # enough for all that a pipe or a terminal holds; an end, if a child of the command writes on


class _Command:
    def __init__(self, line: Line, request: frames.Request) -> None:
        self._line, self._input = line, queue.SimpleQueue[bytes]()
        terminals = request["terminals"]
        self._master, slave = os.openpty() if terminals else (-1, -1)
        if terminals:
            self._resize(bytes.fromhex(request["size"]))
            if 0 not in terminals:  # the caller's terminal is not made raw, so it adds the carriage returns
                modes = termios.tcgetattr(slave)
                modes[1] &= ~termios.OPOST
                termios.tcsetattr(slave, termios.TCSANOW, modes)
        ends = [(self._master, slave) if fd in terminals else os.pipe()[:: 1 if fd else -1] for fd in range(3)]
        self._ours, theirs = zip(*ends, strict=True)
        self._pid = os.fork()
        if not self._pid:
            launch.reporting(lambda: _become_command(request, theirs))
        self._pidfd = os.pidfd_open(self._pid)
        for fd in set(theirs):
            os.close(fd)
        # Where both go to the terminal they are one stream. Where neither does, it still echoes.
        self._outputs = {self._master: Frame.INPUT} if terminals else {}
        self._outputs |= {self._ours[frame]: frame for frame in (Frame.ERRORS, Frame.OUTPUT)}

    def attend(self) -> None:
        (listener := threading.Thread(target=self._obey, daemon=True)).start()
        threading.Thread(target=self._feed, daemon=True).start()
        while self._pidfd not in (ready := select.select([self._pidfd, *self._outputs], [], [])[0]):
            self._pass_on(ready)
        for _ in range(_LAST_READS):
            self._pass_on(select.select(self._outputs, [], [], 0)[0])
        self._line.send(Frame.EXIT, bytes([launch.exit_code(os.waitpid(self._pid, 0)[1])]))
        listener.join()  # to close first, with input on its way, would reset the connection and lose output

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfd, number)

    def _pass_on(self, ready: list[int]) -> None:
        for fd in ready:
            if data := frames.read_some(fd):
                self._line.send(self._outputs[fd], data)
            else:
                del self._outputs[fd]

    def _obey(self) -> None:
        with suppress(OSError):
            while True:
                match self._line.receive():
                    case Frame.INPUT, data:
                        self._input.put(data)
                    case Frame.SIGNAL, data:
                        self.signal(data[0])
                    case Frame.RESIZE, data:
                        self._resize(data)
        self.signal(signal.SIGKILL)  # `exec` was killed

    def _feed(self) -> None:
        with suppress(OSError):
            while data := self._input.get():
                frames.write_all(self._ours[0], data)
                self._line.send(Frame.TAKEN)
            if self._ours[0] != self._master:
                os.close(self._ours[0])

    def _resize(self, size: bytes) -> None:
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, size)


def _become_command(request: frames.Request, streams: tuple[int, ...]) -> NoReturn:
    os.setsid()
    for fd, stream in enumerate(streams):
        os.dup2(stream, fd)
    if request["version"] != frames.VERSION:
        raise SojournError("This testbed was started by another version of Sojourn. Take it down and up again.")
    for fd in request["terminals"][:1]:
        fcntl.ioctl(fd, termios.TIOCSCTTY, 0)
    os.chdir(request["environment"]["PWD"])
    os.umask(request["umask"])
    account = launch.become(request["user"], request["host"]) if request["user"] else {}
    launch.execute(request["command"], request["environment"] | account, request["host"])


def serve(connection: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    line = Line(connection)
    command = _Command(line, json.loads(line.receive()[1]))
    try:
        command.attend()
    except OSError:
        command.signal(signal.SIGKILL)


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.create_server((agent_link.INNER_ADDRESS, agent_link.PORT))
    while True:
        connection, (address, _) = listener.accept()
        with connection:
            if address == agent_link.OUTER_ADDRESS and not os.fork():  # not the guest's own users
                listener.close()
                with suppress(OSError):
                    serve(connection)
                os._exit(0)


if __name__ == "__main__":
    main()
