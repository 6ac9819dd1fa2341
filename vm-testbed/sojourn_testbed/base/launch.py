"""The last steps of `exec`, which run in the process that becomes the command, on the machine or in a guest."""

import os
import pwd
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.text import printable
from sojourn_testbed.base.layout import SITE

FORWARDED_SIGNALS = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGCONT,
    signal.SIGWINCH,
}


def become_user(user: str, host: str) -> dict[str, str]:
    """Switch to a user's ids and groups, and return that user's environment variables."""
    try:
        account = pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
    except KeyError:
        hint = "" if host == SITE else " Every host has user1 and user2."
        raise SojournError(f"There is no user {user} on {host}.{hint}", ErrorKind.USAGE) from None
    os.initgroups(account.pw_name, account.pw_gid)
    os.setgid(account.pw_gid)
    os.setuid(account.pw_uid)
    return {"HOME": account.pw_dir, "USER": account.pw_name, "LOGNAME": account.pw_name}


def execute(command: Sequence[str], environment: dict[str, str], host: str) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these signals, and the command would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except (FileNotFoundError, ValueError):
        raise SojournError(f"There is no command {command[0]} on {host}.", ErrorKind.NO_SUCH_COMMAND) from None
    except OSError as error:
        raise SojournError(f"Cannot run {command[0]} on {host}: {error.strerror}.", ErrorKind.CANNOT_EXECUTE) from None


def exit_code(status: int) -> int:
    """Convert a wait status to an exit code, as a shell does."""
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def exit_on_error(function: Callable[[], NoReturn]) -> NoReturn:
    """Run a function that execs or exits. If it raises instead, print the error and exit."""
    try:
        function()
    except SojournError as error:
        about_command = error.kind in (ErrorKind.NO_SUCH_COMMAND, ErrorKind.CANNOT_EXECUTE)
        message, code = str(error), error.job_exit_code if about_command else error.exit_code
    except OSError as error:
        message, code = f"{explain(error)}.", 1
    print(f"sojourn-testbed: {printable(message)}", file=sys.stderr, flush=True)
    os._exit(code)
