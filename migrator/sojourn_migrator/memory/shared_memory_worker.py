"""A process that hashes or allocates shared memory for the migrator, for the duration of one move.

The migrator can do neither itself. Hashing is quick only through a mapping, which raises SIGBUS if the task truncates
the object. And the kernel charges a page to the cgroup of the process that allocates it, which must be the task's.
"""

import mmap
import os
import socket
import struct
import subprocess
import sys
from array import array
from collections.abc import Sequence
from itertools import chain

from xxhash import xxh3_64_intdigest

_REQUEST, _ERROR = struct.Struct("QQ"), struct.Struct("i")
_ANSWER_SECONDS = 120.0


class Worker:
    """The migrator's handle on one worker. Its methods block, and raise OSError if the worker has failed or died."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(_ANSWER_SECONDS)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-m", __name__], stdin=theirs.fileno(), env={}, cwd="/"
            )
        self.pid, self._table = self._process.pid, open(os.memfd_create("blocks"), "w+b")  # noqa: SIM115

    def await_start(self) -> None:
        socket.send_fds(self._socket, [_REQUEST.pack(0, 0)], [])
        self._await_answer()

    def allocate(self, fd: int, start: int, end: int) -> None:
        socket.send_fds(self._socket, [_REQUEST.pack(start, end - start)], [fd])
        self._await_answer()

    def begin_hashing(self, fd: int, blocks: Sequence[tuple[int, int]], seed: int) -> None:
        """Have the worker hash these blocks of an object. `digests` waits for the result."""
        self._table.seek(0)
        array("Q", chain.from_iterable(blocks)).tofile(self._table)
        self._table.flush()
        socket.send_fds(self._socket, [_REQUEST.pack(len(blocks), seed)], [fd, self._table.fileno()])

    def digests(self, count: int) -> Sequence[int]:
        self._await_answer()
        return array("Q", os.pread(self._table.fileno(), 8 * count, 0))

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._socket.close()
        self._table.close()

    def _await_answer(self) -> None:
        if not (answer := self._socket.recv(_ERROR.size)):
            raise OSError("The process that handles the task's shared memory has ended")
        if number := _ERROR.unpack(answer)[0]:
            raise OSError(number, os.strerror(number))


def _hash(views: dict[tuple[int, int], memoryview], fd: int, table: int, count: int, seed: int) -> None:
    """Replace the table of blocks by their digests. The mapping is kept, so that the freeze takes no page faults."""
    status, edges = os.fstat(fd), array("Q", os.pread(table, 16 * count, 0))
    if len(view := views.get(key := (status.st_dev, status.st_ino), memoryview(b""))) < status.st_size:
        view = views[key] = memoryview(mmap.mmap(fd, 0, mmap.MAP_PRIVATE, mmap.PROT_READ))
    digests = [xxh3_64_intdigest(view[start:end], seed) for start, end in zip(edges[::2], edges[1::2], strict=True)]
    os.pwrite(table, array("Q", digests), 0)


def _serve(migrator: socket.socket) -> None:
    views: dict[tuple[int, int], memoryview] = {}
    while (message := socket.recv_fds(migrator, _REQUEST.size, 2))[0]:
        (first, second), fds, error = _REQUEST.unpack(message[0]), message[1], 0
        try:
            if len(fds) == 1:
                os.posix_fallocate(fds[0], first, second)
            elif fds:
                _hash(views, fds[0], fds[1], first, second)
        except OSError as failure:
            error = failure.errno or -1
        for fd in fds:
            os.close(fd)
        migrator.send(_ERROR.pack(error))


if __name__ == "__main__":
    _serve(socket.socket(fileno=0))
