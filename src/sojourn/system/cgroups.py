"""Reads and changes cgroups, on pure v2 hosts and on hybrid hosts, whose controllers are on v1.

Reading needs no privilege.
"""

import math
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from sojourn.errors import SojournError
from sojourn.system.procfs import read

UNIFIED = ""  # The name that stands for the v2 hierarchy wherever a controller is expected.
MAX_CPU_WEIGHT = 100.0  # The highest weight that cgroup v2 allows, as a multiple of the default.
# A process that leaves a daemon's cgroup must also leave it in these v1 hierarchies. Otherwise the process stays under
# the daemon's limits, and is killed with the daemon.
_V1_HIERARCHIES = ("memory", "cpu", "cpuset", "pids", "name=systemd")
_MOST_SUMMED_CGROUPS = 64  # Every keeper reads the sum, so adding up more would cost a host the square of its tasks.
# An extended attribute of this name, plus a controller's, marks a cgroup in which Sojourn has enabled that controller.
_ENABLED_MARK = "trusted.sojourn.enabled."
# The settings that a cgroup loses when its parent disables a controller, with the first word of each one's default.
_DEFAULTS = {
    "cpu": {"cpu.weight": "100", "cpu.idle": "0", "cpu.max": "max", "cpu.uclamp.min": "0.00", "cpu.uclamp.max": "max"},
    "memory": {
        "memory.min": "0",
        "memory.low": "0",
        "memory.high": "max",
        "memory.max": "max",
        "memory.swap.max": "max",
    },
}


@cache
def mounts() -> dict[str, str]:
    """Return the mount points of the v2 hierarchy and of each v1 controller."""
    found: dict[str, str] = {}
    # Not splitlines(): a mount point may contain any other kind of line end.
    for line in read("/proc/self/mounts").split("\n")[:-1]:
        _, point, kind, options, *_ = line.split(" ")
        if kind == "cgroup2":
            found.setdefault(UNIFIED, point)
        elif kind == "cgroup":
            found |= {name: point for name in _V1_HIERARCHIES if name in options.split(",") and name not in found}
    if UNIFIED not in found:
        raise SojournError("No cgroup v2 hierarchy is mounted. Boot with systemd.unified_cgroup_hierarchy=1.")
    return found


@cache
def bars_real_time() -> bool:
    """Return whether a new v1 cpu cgroup admits no real-time thread, as with the kernel option RT_GROUP_SCHED."""
    return "cpu" in mounts() and os.path.exists(f"{mounts()['cpu']}/cpu.rt_runtime_us")


def stat_value(text: str, name: str) -> int:
    """Return the number after `name` in a text of `name number` lines, or 0 if the name is missing."""
    match = re.search(rf"^{name} (\d+)", text, re.MULTILINE)
    return int(match[1]) if match else 0


def _make_folder(path: str) -> None:
    """Create a cgroup that the monitor can read, whatever the caller's umask."""
    with suppress(FileExistsError):
        os.mkdir(path)
        os.chmod(path, 0o755)


@dataclass(frozen=True)
class Cgroup:
    """One cgroup, which has the same path in the v2 hierarchy and in each v1 hierarchy."""

    path: str  # The path below the root cgroup, whose own path is ''.

    def __truediv__(self, name: str) -> "Cgroup":
        return Cgroup(f"{self.path}/{name}".lstrip("/"))

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Cgroup":
        return Cgroup(self.path.rpartition("/")[0])

    def with_ancestors(self) -> list["Cgroup"]:
        """Return this cgroup and its ancestors, with the root last."""
        return [self, *self.parent.with_ancestors()] if self.path else [self]

    def folder(self, controller: str = UNIFIED) -> str:
        return f"{mounts().get(controller, mounts()[UNIFIED])}/{self.path}"

    def read(self, file: str, controller: str = UNIFIED) -> str:
        return read(f"{self.folder(controller)}/{file}")

    def write(self, file: str, value: object, controller: str = UNIFIED) -> None:
        Path(self.folder(controller), file).write_text(str(value))

    def children(self) -> list["Cgroup"]:
        return [self / name for name in self.child_names()]

    def child_names(self) -> list[str]:
        try:
            with os.scandir(self.folder()) as entries:
                return [entry.name for entry in entries if entry.is_dir()]
        except OSError:
            return []

    def processes(self) -> list[int]:
        # The kernel shows 0 for a process that is outside the reader's PID namespace.
        return [pid for pid in map(int, self.read("cgroup.procs").split()) if pid]

    def populated(self) -> bool:
        return bool(stat_value(self.read("cgroup.events"), "populated"))

    def cpu_seconds(self) -> float:
        return stat_value(self.read("cpu.stat"), "usage_usec") / 1e6

    def kernel_cpu_seconds(self) -> float:
        return stat_value(self.read("cpu.stat"), "system_usec") / 1e6

    def memory_bytes(self) -> int:
        return sum(self.memory_use())

    def memory_use(self) -> tuple[int, int]:
        """Return the bytes of private and of shared memory. Unlike the page cache, a move has to transfer both.

        The kernel does not say of which kind the pages in swap are, so they all count as private.
        """
        private, shared, swapped = self.memory_parts()
        return private + swapped, shared

    def resident_bytes(self) -> int:
        return sum(self.memory_parts()[:2])

    def memory_parts(self) -> tuple[int, int, int]:
        """Return the bytes of private and of shared memory that are in RAM, and the bytes that are only in swap."""
        stat = self.read("memory.stat", "memory")
        if "memory" in mounts():
            return stat_value(stat, "total_rss"), stat_value(stat, "total_shmem"), stat_value(stat, "total_swap")
        # A page that has been read back keeps its place in swap until it is written to.
        swapped = int(self.read("memory.swap.current") or 0) - stat_value(stat, "swapcached")
        return stat_value(stat, "anon"), stat_value(stat, "shmem"), max(0, swapped)

    def file_cache_bytes(self) -> tuple[int, int]:
        """Return the bytes of the cache of files, and those of them that are mapped. Shared memory is in neither."""
        stat = self.read("memory.stat", "memory")
        names = ("total_cache", "total_mapped_file") if "memory" in mounts() else ("file", "file_mapped")
        cached, mapped = (stat_value(stat, name) for name in names)
        cached -= stat_value(stat, "total_shmem" if "memory" in mounts() else "shmem")
        return cached, min(cached, mapped)

    def memory_kills(self) -> int:
        """Return how many of the cgroup's processes the kernel has killed for lack of memory."""
        return stat_value(
            self.read("memory.oom_control" if "memory" in mounts() else "memory.events", "memory"), "oom_kill"
        )

    def memory_peak_bytes(self) -> int:
        """Return the most memory that the cgroup has had, or 0 before Linux 5.19 under cgroup v2."""
        return int(self.read("memory.max_usage_in_bytes" if "memory" in mounts() else "memory.peak", "memory") or 0)

    def cpu_capacity(self) -> float:
        """Return how many cores this cgroup can use, under its own and its ancestors' quotas and cpusets."""
        capacity = float(os.cpu_count() or 1)
        for group in self.with_ancestors():
            if "cpu" in mounts():
                quota = group.read("cpu.cfs_quota_us", "cpu").split() + group.read("cpu.cfs_period_us", "cpu").split()
            else:
                quota = group.read("cpu.max").split()
            if quota and quota[0].isdigit():
                capacity = min(capacity, int(quota[0]) / int(quota[1]))
            cpus = group.read("cpuset.effective_cpus" if "cpuset" in mounts() else "cpuset.cpus.effective", "cpuset")
            if spans := re.findall(r"(\d+)(?:-(\d+))?", cpus):
                capacity = min(capacity, sum(int(last or first) - int(first) + 1 for first, last in spans))
        return capacity

    def memory_limit_and_free(self) -> tuple[float, float]:
        """Return the lowest memory limit of this cgroup and its ancestors, and the least that is free under any limit.

        Both are infinite if there is no limit.
        """
        limit = free = math.inf
        for group in self.with_ancestors()[:-1]:
            text = group.read("memory.limit_in_bytes" if "memory" in mounts() else "memory.max", "memory").strip()
            if text.isdigit() and int(text) < 1 << 62:
                limit, free = min(limit, int(text)), min(free, max(0, int(text) - group._subtree_resident_bytes()))
        return limit, free

    def _subtree_resident_bytes(self) -> int:
        """Add up the private memory cgroup by cgroup. The kernel's sum for an ancestor can be two seconds old."""
        if stat_value(self.read("cgroup.stat"), "nr_descendants") > _MOST_SUMMED_CGROUPS:
            return self.resident_bytes()
        v1, private = "memory" in mounts(), 0
        for folder, children, _ in os.walk(self.folder("memory")):
            if v1 or not children:  # Under v2 only the leaves have processes.
                private += stat_value(read(f"{folder}/memory.stat"), "rss" if v1 else "anon")
        return private + self.memory_parts()[1]

    def create(self, controllers: tuple[str, ...] = ("memory",)) -> None:
        for group in reversed(self.with_ancestors()[:-1]):
            _make_folder(group.folder())
            for controller in controllers:
                if controller not in mounts():
                    group.parent._enable(controller)
                    continue
                _make_folder(group.folder(controller))
                for file in ("cpuset.cpus", "cpuset.mems") if controller == "cpuset" else ():
                    # A new v1 cpuset has no CPUs or memory nodes, and accepts no process until it does.
                    if not group.read(file, controller).strip():
                        group.write(file, group.parent.read(file, controller), controller)

    def _enable(self, controller: str) -> None:
        offered, enabled = (self.read(file).split() for file in ("cgroup.controllers", "cgroup.subtree_control"))
        if controller in offered and controller not in enabled:
            os.setxattr(self.folder(), _ENABLED_MARK + controller, b"1")
            self.write("cgroup.subtree_control", f"+{controller}")

    def release(self, controller: str) -> None:
        """Disable a v2 controller for this cgroup's children, if `create` has enabled it and no child uses it."""
        # The kernel itself refuses while a child has the controller enabled for its own children.
        with suppress(OSError):
            os.getxattr(self.folder(), _ENABLED_MARK + controller)
            defaults = _DEFAULTS[controller].items()
            if all(
                child.read(file).split()[:1] in ([], [word]) for child in self.children() for file, word in defaults
            ):
                self.write("cgroup.subtree_control", f"-{controller}")
                os.removexattr(self.folder(), _ENABLED_MARK + controller)

    def set_cpu_weight(self, share: float) -> None:
        """Set the CPU weight among this cgroup's siblings, as a multiple of the default, if it has a cpu controller.

        A share of 0 uses `cpu.idle`, which came with Linux 5.15. An older kernel gets the lowest weight instead.
        """
        with suppress(OSError):
            if has_idle := bool(self.read("cpu.idle", "cpu")):
                self.write("cpu.idle", int(not share), "cpu")
            if share or not has_idle:
                file, default, least = ("cpu.shares", 1024, 2) if "cpu" in mounts() else ("cpu.weight", 100, 1)
                self.write(file, max(least, round(default * share)), "cpu")

    def pressure_seconds(self, resource: str) -> float | None:
        """Return for how long some thread has waited for the resource, or None if the kernel does not measure that."""
        text = self.read(f"{resource}.pressure") if self.path else read(f"/proc/pressure/{resource}")
        return int(match[1]) / 1e6 if (match := re.search(r"total=(\d+)", text)) else None

    def limit_memory(self, limit_bytes: int) -> None:
        v1 = "memory" in mounts()
        swap, swap_limit = ("memory.memsw.limit_in_bytes", limit_bytes) if v1 else ("memory.swap.max", 0)
        # Under v1 the memory-plus-swap limit may never be below the memory limit. It must be set first when the limits
        # rise and last when they fall, so it is written both before and after.
        with suppress(OSError):
            self.write(swap, swap_limit, "memory")
        self.write("memory.limit_in_bytes" if v1 else "memory.max", limit_bytes, "memory")
        # Without a swap limit, the cgroup could exceed its memory limit by swapping.
        if self.read(swap, "memory"):
            self.write(swap, swap_limit, "memory")

    def procs_files(self) -> list[str]:
        """Return the cgroup.procs files to which a PID must be written to move a process into this cgroup.

        In a v1 hierarchy that lacks this cgroup, the nearest ancestor is used.
        """
        folders = [self.folder()] + [
            next(folder for group in self.with_ancestors() if os.path.isdir(folder := group.folder(controller)))
            for controller in mounts()
            if controller != UNIFIED
        ]
        return [f"{folder}/cgroup.procs" for folder in dict.fromkeys(folders)]

    def enter(self) -> None:
        """Move the calling process into this cgroup."""
        for file in self.procs_files():
            Path(file).write_text("0")

    def enter_pod(self) -> None:
        """Like `enter`, but a pod that has no v1 cpu cgroup also stays out of the one that contains the other pods."""
        self.enter()
        if bars_real_time() and not os.path.isdir(self.folder("cpu")):
            outer = next(one for one in self.parent.parent.with_ancestors() if os.path.isdir(one.folder("cpu")))
            outer.write("cgroup.procs", 0, "cpu")

    def kill(self) -> None:
        """Kill every process in this cgroup and below it, frozen or not. The processes take a moment to exit."""
        with suppress(FileNotFoundError):
            self.write("cgroup.kill", 1)

    def kill_and_wait(self, seconds: float = 10.0) -> None:
        """Kill every process, and block until they have exited or the time has passed."""
        self.kill()
        deadline = time.monotonic() + seconds
        while self.populated() and time.monotonic() < deadline:
            time.sleep(0.01)

    def remove(self) -> None:
        for controller in mounts():
            for folder, _, _ in os.walk(self.folder(controller), topdown=False):
                with suppress(FileNotFoundError):
                    os.rmdir(folder)
