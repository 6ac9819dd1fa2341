"""Checks what the kernel offers for measuring, limiting and copying a task's memory and processor time."""

import os

from sojourn.errors import SojournError
from sojourn.system import cgroups, procfs
from sojourn_migrator.admin.doctor.note import Note
from sojourn_migrator.dump import precopy
from sojourn_migrator.memory import userfaultfd


def _cgroups() -> str:
    mounts = cgroups.mounts()
    if "memory" not in mounts and "memory" not in cgroups.Cgroup("").read("cgroup.controllers").split():
        raise SojournError("There is no memory controller. Boot with cgroup_enable=memory.")
    return f"{'Hybrid, with v2' if len(mounts) > 1 else 'Pure v2'} at {mounts[cgroups.UNIFIED]}."


def _pressure() -> str:
    if not procfs.read("/proc/pressure/cpu"):
        raise Note("The kernel reports no pressure, so load is measured more coarsely. Boot with psi=1.")
    return "The kernel reports pressure."


def _memory() -> str:
    if os.geteuid() != 0:
        raise Note("Not checked. Run `sojourn doctor` as root.")
    if not userfaultfd.supports_lazy_pages():
        raise Note("The kernel lacks userfaultfd, so all memory travels in the freeze. Use the distribution's kernel.")
    if not precopy.can_write_protect():
        raise Note("Changed pages are found by hashes, which lengthens a freeze. Linux 6.7 on x86-64 avoids that.")
    return "Memory is pre-copied under write-protection, and loaded lazily after the resume."


CHECKS = {"cgroups": _cgroups, "pressure": _pressure, "memory": _memory}
