"""Finds out whether systemd-oomd runs, and whether it kills for lack of swap."""

import re
import subprocess

from sojourn.system.cgroups import Cgroup

_SERVICE = Cgroup("system.slice/systemd-oomd.service")
_ANSWER_SECONDS = 30.0


def is_running() -> bool:
    return _SERVICE.populated()


def watches_swap() -> bool:
    """Ask systemd-oomd whether any unit has ManagedOOMSwap=kill. This blocks, so use it in a thread."""
    if not is_running():  # The question would start it.
        return False
    command = ["oomctl", "--no-pager", "dump"]
    return lists_swap_cgroup(subprocess.check_output(command, text=True, errors="replace", timeout=_ANSWER_SECONDS))


def lists_swap_cgroup(dump: str) -> bool:
    return bool(re.search(r"^Swap Monitored CGroups:\n\s+Path:", dump, re.MULTILINE))
