"""Keeps a move waiting at a step. One that never comes there fails its case."""

import fcntl
import os
import signal
import socket
from contextlib import ExitStack, contextmanager

from sojourn_migrator import failpoints
from tests.cluster.faults.cases import STEPS
from tests.cluster.faults.host import inner_pid
from tests.cluster.lab import until

# CRIU has no failpoints, but a lease on an image keeps it waiting to open that. The lease is taken at the step before.
# It writes a process's pagemap while its own code runs in there, and reads its descriptors while it makes it.
_WITHIN_CRIU = {"dumping": ("prepared", "pagemap-{}.img"), "restoring": ("sent", "fdinfo-*.img")}


@contextmanager
def leased(path):
    """Whoever opens the file waits until the block ends."""
    lease = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
    try:
        fcntl.fcntl(lease, fcntl.F_SETSIG, signal.SIGURG)  # which does nothing
        fcntl.fcntl(lease, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield lease
    finally:
        os.close(lease)


def is_wanted(lease):
    return fcntl.fcntl(lease, fcntl.F_GETLEASE) != fcntl.F_WRLCK


@contextmanager
def paused_at(step, sides, job, begin):
    """Calls `begin`, and gives what that returns once the move is at the step. It waits there until the block ends."""
    failpoint, image = _WITHIN_CRIU.get(step, (step, None))
    path = sides[STEPS[failpoint]].path(f"{failpoints.FOLDER}/{failpoint}")
    path.parent.mkdir(0o700, exist_ok=True)
    with ExitStack() as stack:
        with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
            listener.settimeout(60)
            try:
                begun = begin()
                waiting = stack.enter_context(listener.accept()[0])
            except TimeoutError:
                raise AssertionError(f"The move never came to {failpoint}: {begun.result()}") from None
            finally:
                path.unlink()
        if image:
            folder, name = sides[STEPS[step]].images(job), image.format(inner_pid(sides["source"].tally_pid(job)))
            lease = stack.enter_context(leased(max(folder.glob(name), default=folder / name)))
            waiting.close()
            until(lambda: is_wanted(lease), f"CRIU to open {name}")
        yield begun
