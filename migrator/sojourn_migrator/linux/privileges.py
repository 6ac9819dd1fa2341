"""What a task would get from the daemon above it, and must not."""

from contextlib import suppress

from sojourn.system.libc import libc, syscall
from sojourn_migrator.linux import syscalls

_JOIN_SESSION_KEYRING = 1
_READ_BOUND, _DROP_BOUND, _SET_NO_NEW_PRIVS = 23, 24, 38


def leave_keyring() -> None:
    """Whoever inherits a session keyring may use its keys: root's, and those that other users' tasks put there."""
    with suppress(OSError):  # a kernel without keyrings, or a container that bars them
        syscall("keyctl", _JOIN_SESSION_KEYRING, 0)


def limit(bounding_set: int | None, *, no_new: bool) -> None:
    """As the caller was limited. Neither takes anything from this process before it executes another program."""
    for capability in range(64) if bounding_set is not None else ():
        if not (bounding_set or 0) >> capability & 1 and libc.prctl(_READ_BOUND, capability, 0, 0, 0) > 0:
            syscalls.prctl(_DROP_BOUND, capability)
    if no_new:
        syscalls.prctl(_SET_NO_NEW_PRIVS, 1)
