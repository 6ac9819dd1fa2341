"""Measures ZFS's cache, the ARC. The kernel shrinks it as it does the page cache, but omits it from MemAvailable."""

import re

from sojourn.system.procfs import read


def reclaimable_bytes(path: str = "/proc/spl/kstat/zfs/arcstats") -> int:
    """Return how far the ARC is above its least size, or 0 on a host without ZFS."""
    sizes = dict(re.findall(r"^(size|c_min) +\d+ +(\d+)$", read(path), re.MULTILINE))
    return max(0, int(sizes.get("size", 0)) - int(sizes.get("c_min", 0)))
