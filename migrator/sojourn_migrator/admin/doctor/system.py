"""Checks the kernel, SELinux and the file systems that pods need."""

import os
import platform
import re
from pathlib import Path

from sojourn.errors import SojournError
from sojourn.membership.members import Role
from sojourn.system import procfs
from sojourn_migrator.admin import services
from sojourn_migrator.admin.doctor.note import Note
from sojourn_migrator.admin.own_folders_check import check_own_folders
from sojourn_migrator.home import support
from sojourn_migrator.linux import selinux

OLDEST_KERNEL = (5, 14)  # the first with cgroup.kill
_CAP_SYS_RESOURCE = 24


def _kernel() -> str:
    release = platform.release()
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < OLDEST_KERNEL:
        raise SojournError(f"Linux {release} is too old. Install {'.'.join(map(str, OLDEST_KERNEL))} or later.")
    if platform.machine() != "x86_64":
        raise Note(f"Linux {release} on {platform.machine()}. Sojourn is tested on x86_64 only.")
    return f"Linux {release} on {platform.machine()}."


def _namespaces() -> str:
    kinds = ("mnt", "pid", "net", "uts", "ipc", "time")
    if missing := [kind for kind in kinds if not Path("/proc/self/ns", kind).exists()]:
        raise SojournError(f"The kernel lacks {', '.join(missing)} namespaces. Use the distribution's standard kernel.")
    if not Path("/proc/sys/kernel/ns_last_pid").exists():
        raise SojournError("The kernel lacks CONFIG_CHECKPOINT_RESTORE. Use the distribution's standard kernel.")
    return f"The kernel has {', '.join(kinds)} namespaces, and checkpoint support."


def _selinux() -> str:
    if not selinux.is_enforcing():
        return "SELinux is permissive." if selinux.is_enabled() else "SELinux is off."
    if os.geteuid() != 0:
        raise Note("SELinux is enforcing. Run `sojourn doctor` as root to check the migrator's label.")
    for pid in services.daemon_pids(Role.MIGRATOR):
        if (kind := selinux.type_in(selinux.label_of(pid))) != selinux.UNCONFINED_TYPE:
            problem = f"The migrator has the type {kind}, not {selinux.UNCONFINED_TYPE}, so it admits only root."
            raise SojournError(f"{problem} Run `sojourn join`. The policy must have its module `unconfined`.")
    return f"SELinux is enforcing. Only users whose logins are {selinux.UNCONFINED_USER} can run tasks here."


def _limits() -> str:
    if os.geteuid() != 0:
        raise Note("Not checked. Run `sojourn doctor` as root.")
    capabilities = re.search(r"CapEff:\s*(\w+)", procfs.read("/proc/self/status"))
    if not (capabilities and int(capabilities[1], 16) >> _CAP_SYS_RESOURCE & 1):
        raise Note(
            "Root lacks CAP_SYS_RESOURCE, as in some containers. Before Linux 6.7 a task then moves only up to about "
            "1 GiB for each 2,048 descriptors that `ulimit -Hn` allows. Grant the capability, or raise that limit."
        )
    return "Root may raise limits."


def _run_folder() -> str:
    if not re.search(r"^\S+ /run tmpfs ", procfs.read("/proc/self/mounts"), re.MULTILINE):
        raise Note("/run is not a tmpfs, so CRIU probes the kernel in every freeze. Mount a tmpfs there.")
    return "/run is a tmpfs, so CRIU remembers what it learns of the kernel."


def _home_files() -> str:
    if problem := support.problem():
        raise Note(f"{problem} This host takes only tasks whose home it is.")
    return "FUSE is there, so this host can take tasks whose home is another host."


def _own_folders() -> str:
    if os.geteuid() != 0:
        raise Note("Run `sojourn doctor` as root to test the loop device that each task needs.")
    return check_own_folders()


CHECKS = {
    "kernel": _kernel,
    "namespaces": _namespaces,
    "selinux": _selinux,
    "limits": _limits,
    "run-folder": _run_folder,
    "home-files": _home_files,
    "own-folders": _own_folders,
}
