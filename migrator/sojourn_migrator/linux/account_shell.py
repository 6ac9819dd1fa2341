"""Checks whether a user's login shell would run a command that came by ssh."""

import ctypes
import os
from collections.abc import Iterator

# These shells refuse some or all commands, although /etc/shells often lists them.
_RESTRICTED = frozenset(
    {"nologin", "false", "true", "git-shell", "rbash", "rksh", "rksh93", "rzsh", "rssh", "scponly", "lshell", "rush"}
)


def denial_reason(shell: str) -> str | None:
    """Return what is wrong with the shell, as the end of a sentence, or None if it runs any command.

    Trying the shell would run the user's start-up files, so it must be one that /etc/shells lists instead.
    """
    shell = shell or "/bin/sh"
    program = os.path.realpath(shell)
    if {os.path.basename(shell), os.path.basename(program)} & _RESTRICTED:
        return f"their login shell there is {shell}"
    if not (os.path.isfile(program) and os.stat(program).st_mode & 0o111):
        return f"their login shell, {shell}, is missing there or is not executable"
    if program not in map(os.path.realpath, _listed_shells()):
        return f"its /etc/shells does not list their login shell, {shell}"
    return None


def _listed_shells() -> Iterator[str]:
    libc = ctypes.CDLL(None)
    libc.getusershell.restype = ctypes.c_char_p
    libc.setusershell()
    return map(os.fsdecode, iter(libc.getusershell, None))
