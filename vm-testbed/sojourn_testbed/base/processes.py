"""Runs, waits for and kills the testbed's processes, always with a timeout."""

import errno
import subprocess
import time
from collections.abc import Callable, Sequence

from sojourn.errors import SojournError
from sojourn.system import served_mounts
from sojourn.system.cgroups import Cgroup
from sojourn_testbed.base.layout import PATH

TIMEOUT_SECONDS = 60.0
GUEST_SECONDS = 600.0  # for work on a guest's emulated processor
ENVIRONMENT = {"PATH": PATH, "LANG": "C.UTF-8"}


def capture(
    command: Sequence[str], action: str, input_text: str = "", seconds: float = TIMEOUT_SECONDS
) -> subprocess.CompletedProcess[str]:
    """Run a command and capture its output.

    `action` completes the error message "Could not ...". The command gets its own session, so that ^C reaches only the
    caller, which cleans up.
    """
    try:
        return subprocess.run(
            command,
            input=input_text,
            capture_output=True,
            text=True,
            errors="replace",
            env=ENVIRONMENT,
            cwd="/",
            start_new_session=True,
            timeout=seconds,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise SojournError(f"Could not {action} within {seconds:.0f} s.") from None


def check(command: Sequence[str], action: str, input_text: str = "", seconds: float = TIMEOUT_SECONDS) -> str:
    result = capture(command, action, input_text, seconds)
    if result.returncode:
        raise SojournError(f"Could not {action}: {' '.join(result.stderr.split()).rstrip('.')}.")
    return result.stdout


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def wait_until(condition: Callable[[], bool], what: str, seconds: float = TIMEOUT_SECONDS) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise SojournError(f"Gave up waiting for {what} after {seconds:.0f} s.")
        time.sleep(0.02)


def kill_all(cgroup: Cgroup) -> None:
    abort_at = time.monotonic() + 1

    def empty() -> bool:
        cgroup.kill()  # Kill on every check, because an `exec` may be just entering the cgroup.
        if time.monotonic() > abort_at:
            served_mounts.abort_connections(cgroup)
        return not cgroup.populated()

    wait_until(empty, f"the processes in {cgroup.path} to end")


def kill_and_remove(cgroup: Cgroup) -> None:
    def removed() -> bool:
        kill_all(cgroup)
        try:
            cgroup.remove()
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            return False
        return True

    wait_until(removed, f"the cgroup {cgroup.path} to be removed")
