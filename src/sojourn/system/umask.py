"""Reads the umask of this process."""

import re

from sojourn.system.procfs import read


def current_umask() -> int:
    """Return the umask. Unlike `os.umask`, this does not change it for an instant, which other threads would see."""
    return int(re.findall(r"^Umask:\s*(\d+)", read("/proc/self/status"), re.MULTILINE)[0], 8)
