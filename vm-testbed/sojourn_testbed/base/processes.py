"""Starting, awaiting and ending the testbed's processes, each within a deadline."""

import errno
import subprocess
import time
from collections.abc import Callable, Sequence

from sojourn.errors import SojournError
from sojourn.system.cgroups import Cgroup
from sojourn_testbed.base.layout import PATH

PATIENCE_SECONDS = 60.0
GUEST_SECONDS = 600.0  # for what an emulated processor must do
ENVIRONMENT = {"PATH": PATH, "LANG": "C.UTF-8"}


def capture(
    command: Sequence[str], what: str, feed: str = "", seconds: float = PATIENCE_SECONDS
) -> subprocess.CompletedProcess[str]:
    """In a session of its own, so that ^C reaches only the caller, who cleans up."""
    try:
        return subprocess.run(
            command,
            input=feed,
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
        raise SojournError(f"Could not {what} within {seconds:.0f} s.") from None


def check(command: Sequence[str], what: str, feed: str = "", seconds: float = PATIENCE_SECONDS) -> str:
    result = capture(command, what, feed, seconds)
    if result.returncode:
        raise SojournError(f"Could not {what}: {' '.join(result.stderr.split()).rstrip('.')}.")
    return result.stdout


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def wait_until(condition: Callable[[], bool], what: str, seconds: float = PATIENCE_SECONDS) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise SojournError(f"Gave up waiting for {what} after {seconds:.0f} s.")
        time.sleep(0.02)


def end(cgroup: Cgroup) -> None:
    def empty() -> bool:
        cgroup.kill()  # each time, as an `exec` may be on its way in
        return not cgroup.populated()

    wait_until(empty, f"the processes in {cgroup.path} to end")


def end_and_remove(cgroup: Cgroup) -> None:
    def removed() -> bool:
        end(cgroup)
        try:
            cgroup.remove()
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            return False
        return True

    wait_until(removed, f"the cgroup {cgroup.path} to go")
