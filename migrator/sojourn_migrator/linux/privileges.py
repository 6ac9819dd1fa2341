"""Drops the privileges that a task would otherwise inherit from the daemon that starts it."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sojourn.system.libc import checked, libc, syscall
from sojourn_migrator.linux import syscalls

_JOIN_SESSION_KEYRING = 1
_READ_BOUND, _DROP_BOUND, _SET_NO_NEW_PRIVS = 23, 24, 38
_CAPABILITY_VERSION_3 = 0x20080522
CAP_SYS_RESOURCE = 24


def join_new_keyring() -> None:
    """Join a new session keyring. The inherited one has root's keys, and any that other users' tasks have added."""
    with suppress(OSError):  # The kernel may lack keyrings, or a container may forbid them.
        syscall("keyctl", _JOIN_SESSION_KEYRING, 0)


@contextmanager
def without_capability(capability: int) -> Iterator[None]:
    """Take one of the first 32 capabilities out of this thread's effective set for the duration of the block."""
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    checked(libc.capget(header, sets))
    effective = sets[0]
    sets[0] &= ~(1 << capability)
    checked(libc.capset(header, sets))
    try:
        yield
    finally:
        sets[0] = effective
        checked(libc.capset(header, sets))


def restrict(bounding_set: int | None, *, no_new: bool) -> None:
    """Apply the capability bounding set and the no_new_privs flag of the command that submitted the task.

    Neither takes a privilege from this process until it executes another program.
    """
    for capability in range(64) if bounding_set is not None else ():
        if not (bounding_set or 0) >> capability & 1 and libc.prctl(_READ_BOUND, capability, 0, 0, 0) > 0:
            syscalls.prctl(_DROP_BOUND, capability)
    if no_new:
        syscalls.prctl(_SET_NO_NEW_PRIVS, 1)
