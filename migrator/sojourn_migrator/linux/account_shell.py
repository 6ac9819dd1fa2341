"""Checks whether a user's login shell would run a command that came by ssh."""

import os

_NOT_SHELLS = frozenset({"nologin", "false", "true", "sync", "shutdown", "halt"})
_RESTRICTED = frozenset({"git-shell", "rbash", "rksh", "rksh93", "rzsh", "rssh", "scponly", "lshell", "rush"})


def denial_reason(shell: str) -> str | None:
    """Return what is wrong with the shell, as the end of a sentence, or None if it runs any command.

    Like sshd, this does not consult /etc/shells. Trying the shell would run the user's start-up files, so the shells
    that refuse some or all commands are known by name.
    """
    shell = shell or "/bin/sh"
    program = os.path.realpath(shell)
    if {os.path.basename(shell), os.path.basename(program)} & (_NOT_SHELLS | _RESTRICTED):
        return f"their login shell there is {shell}"
    if not (os.path.isfile(program) and os.stat(program).st_mode & 0o111):
        return f"their login shell, {shell}, is missing there or is not executable"
    return None
