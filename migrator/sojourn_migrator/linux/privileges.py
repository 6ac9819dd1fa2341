"""Drops the privileges that a task would otherwise inherit from the daemon that starts it."""

from contextlib import suppress

from sojourn.system.libc import libc, syscall
from sojourn_migrator.linux import syscalls

_JOIN_SESSION_KEYRING = 1
_READ_BOUND, _DROP_BOUND, _SET_NO_NEW_PRIVS = 23, 24, 38


def join_new_keyring() -> None:
    """Join a new session keyring. The inherited one has root's keys, and any that other users' tasks have added."""
    with suppress(OSError):  # The kernel may lack keyrings, or a container may forbid them.
        syscall("keyctl", _JOIN_SESSION_KEYRING, 0)


def restrict(bounding_set: int | None, *, no_new: bool) -> None:
    """Apply the capability bounding set and the no_new_privs flag of the command that submitted the task.

    Neither takes a privilege from this process until it executes another program.
    """
    for capability in range(64) if bounding_set is not None else ():
        if not (bounding_set or 0) >> capability & 1 and libc.prctl(_READ_BOUND, capability, 0, 0, 0) > 0:
            syscalls.prctl(_DROP_BOUND, capability)
    if no_new:
        syscalls.prctl(_SET_NO_NEW_PRIVS, 1)
