"""Runs `sojourn` and `migrate` on a host, forked from a process that has them loaded.

Starting Python for each would cost more than the move that is being tested. As a program, this is that process: each
request brings a command line, its two outputs, and a socket on which its pidfd and then its status go back.
"""

import json
import os
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path


class ForkServer:
    def __init__(self, lab, host, user):
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = "/opt/sojourn-testbed/bin/python", "-I", "-c", Path(__file__).read_text()
            lab.begin(host, *command, user=user, stdin=theirs, stdout=None, stderr=None)

    def begin(self, *arguments):
        return Command(self._requests, arguments)

    def run(self, *arguments, expect=0):
        status, stdout, stderr = self.begin(*arguments).result()
        assert status == expect, f"{arguments} exited {status}: {stderr}"
        return stdout

    def ask(self, *arguments):
        return json.loads(self.run(*arguments, "--json"))

    def close(self):
        self._requests.close()


class Command:
    def __init__(self, requests, arguments):
        self._outputs, self._result = [tempfile.TemporaryFile("w+") for _ in range(2)], None  # noqa: SIM115
        self._news, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            fds = [file.fileno() for file in (*self._outputs, theirs)]
            socket.send_fds(requests, [json.dumps(arguments).encode()], fds)
        self._news.settimeout(90)
        (self._pidfd,) = socket.recv_fds(self._news, 1, 1)[1]

    def interrupt(self):
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfd, signal.SIGINT)

    def result(self):
        """Waits for its status, which is minus the signal that ended it, and its two outputs."""
        if self._result is None:
            with self._news, self._outputs[0] as stdout, self._outputs[1] as stderr:
                status = int(self._news.recv(16))
                stdout.seek(0)
                stderr.seek(0)
                self._result = status, stdout.read(), stderr.read()
            os.close(self._pidfd)
        return self._result


def _serve():
    from sojourn.cli import (
        main,
        migrate,
        run,  # noqa: F401  (so that no fork loads them)
    )

    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while (request := socket.recv_fds(requests, 1 << 16, 3))[0]:
        stdout, stderr, news = request[1]
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if not (pid := os.fork()):
                os.dup2(stdout, 1)
                os.dup2(stderr, 2)
                sys.argv = json.loads(request[0])
                {"sojourn": main, "migrate": migrate}[sys.argv[0]].main()
            asker = socket.socket(fileno=news)
            socket.send_fds(asker, [b"."], [os.pidfd_open(pid)])
            asker.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os._exit(0)
        for fd in request[1]:
            os.close(fd)


if __name__ == "__main__":
    _serve()
