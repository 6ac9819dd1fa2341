"""Stands in for the sender of a Unix message, when its socket is closed or its process has ended."""

import os
import shutil
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from sojourn_migrator import linux
from sojourn_migrator.keeper.launch import LAST_PID_FILE
from sojourn_migrator.keeper.mounts import in_network
from sojourn_migrator.keeper.protocol import SCRATCH

_CLONE_FS = 0x200
_ROOT = f"{SCRATCH}/sender"


@contextmanager
def named(network_fd: int, name: bytes) -> Iterator[socket.socket]:
    """A datagram socket with this name, which may be empty. Its file is made under a root that nobody else sees."""

    def bind_apart() -> None:
        linux.unshare(_CLONE_FS)
        os.chroot(_ROOT)
        os.chdir("/")
        os.makedirs(os.path.dirname(name) or b".", exist_ok=True)
        sender.bind(name)

    with in_network(network_fd):
        sender = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    with sender:
        if name.startswith(b"\0"):
            sender.bind(name)
        elif name:
            os.mkdir(_ROOT)
            try:
                _in_thread(bind_apart)
            finally:
                shutil.rmtree(_ROOT)
        yield sender


def with_pid(pid: int, work: Callable[[], object]) -> None:
    """Works in a thread that has this free PID. Credentials can only name a PID that is in use."""
    _in_thread(work, pid)


def _in_thread(work: Callable[[], object], pid: int = 0) -> None:
    """The task is stopped, so nothing else in the pod takes a PID meanwhile. The pod's next PID stays the same."""
    last = LAST_PID_FILE.read_text()
    try:
        if pid:
            LAST_PID_FILE.write_text(str(pid - 1))
        with ThreadPoolExecutor(1) as pool:
            pool.submit(work).result()
    finally:
        LAST_PID_FILE.write_text(last)
