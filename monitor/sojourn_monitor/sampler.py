"""Measures a host through psutil, cgroups and pressure files. It only reads, and needs no privileges.

The *host* is everything under the parent of Sojourn's cgroup. That is normally the root, and so the whole machine.
"""

import random
import time
from collections.abc import Iterator
from math import inf
from typing import NamedTuple

import psutil

from sojourn.model.hosts import Sample, TaskSample
from sojourn.system import cgroups, procfs, zfs
from sojourn.system.cgroup_activity import CgroupActivity
from sojourn.system.cgroups import Cgroup

_LIMITS_SECONDS = 10.0  # how often the CPU and memory limits, which seldom change, are read
_IDLE_SECONDS = 30.0  # how often a task that has not run is measured all the same
_CONTENDED = 0.25  # Below this CPU pressure, CPU use says enough about the run queue.
_MAX_SAMPLED_THREADS = 12


class _CpuUsage(NamedTuple):
    cores: float
    load: float  # the mean number of threads that were running or waiting to run


class _IdleTask(NamedTuple):
    sample: TaskSample
    measured_at: float
    totals: dict[tuple[str, str], float]


class Sampler:
    """Samples the load, memory and pressure of a host and of each of its tasks."""

    def __init__(self, pods: Cgroup) -> None:
        self._pods, self._host = pods, pods.parent
        self._totals: dict[tuple[str, str], float] = {}
        self._earlier: dict[tuple[str, str], float] = {}
        self._sampled_at = self._limits_read_at = -_LIMITS_SECONDS
        self._elapsed_seconds = 1.0
        self._cpus, self._memory_is_limited = 1.0, False
        self._activity = CgroupActivity(pods)
        self._idle: dict[str, _IdleTask] = {}  # by the name of its pod

    def sample(self) -> Sample:
        """Return a sample whose rates cover the time since the previous call. Cgroups newer than that are left out."""
        now = time.monotonic()
        self._elapsed_seconds, self._sampled_at = now - self._sampled_at, now
        self._earlier, self._totals = self._totals, {}
        if now - self._limits_read_at >= _LIMITS_SECONDS:
            self._limits_read_at = now
            self._cpus = self._pods.cpu_capacity()
            self._memory_is_limited = self._pods.memory_limit_and_free()[0] < inf
        tasks = tuple(self._tasks())
        memory = psutil.virtual_memory()
        limit, free = self._pods.memory_limit_and_free() if self._memory_is_limited else (inf, inf)
        cpu_pressure = self._pressure(self._host, "cpu")
        return Sample(
            cpus=self._cpus,
            owner_load=round(self._owner_load(tasks, cpu_pressure), 2),
            memory_bytes=int(min(memory.total, limit)),
            memory_free_bytes=int(min(memory.available + zfs.reclaimable_bytes(), free)),
            cpu_pressure=cpu_pressure,
            memory_pressure=self._pressure(self._host, "memory"),
            io_pressure=self._pressure(self._host, "io"),
            tasks=tasks,
        )

    def _tasks(self) -> Iterator[TaskSample]:
        """Yield each task's sample. That of a task which was idle, and has not run since, is the same as before."""
        names, was_idle, self._idle = self._pods.child_names(), self._idle, {}
        changed, due_before = self._activity.changed(set(names)), self._sampled_at - _IDLE_SECONDS
        for name in names:
            if (idle := was_idle.get(name)) and name not in changed and idle.measured_at > due_before:
                self._idle[name] = idle
                yield idle.sample
                continue
            pod = self._pods / name
            self._earlier |= idle.totals if idle else {}
            in_kernel = round(self._rate(pod, "kernel", pod.kernel_cpu_seconds()) or 0.0, 3)
            if (usage := self._cpu_usage(pod)) is not None:
                task, parts = name.rpartition("-")[0], pod.memory_parts()
                sample = TaskSample(task, round(usage.cores, 3), round(usage.load, 2), sum(parts), in_kernel, parts[-1])
                if not usage.load:
                    keys = ((pod.path, counter) for counter in ("kernel", "cpu", "cpu.pressure"))
                    totals = {key: self._totals[key] for key in keys if key in self._totals}
                    self._idle[name] = _IdleTask(sample, self._sampled_at, totals)
                yield sample

    def _owner_load(self, tasks: tuple[TaskSample, ...], cpu_pressure: float | None) -> float:
        if self._host.path:
            usages = [self._cpu_usage(group) for group in self._host.children() if group != self._pods]
            return sum(usage.load for usage in usages if usage)
        # The root cgroup's processes need not be in any child, so the owner's load is the machine's minus the tasks'.
        times = psutil.cpu_times()
        busy = self._rate(self._host, "busy", times.user + times.nice + times.system) or 0.0
        used = max(0.0, busy - (self._rate(self._pods, "cpu", self._pods.cpu_seconds()) or 0.0))
        if cpu_pressure is not None and cpu_pressure < _CONTENDED:
            return used
        # The count of running processes includes the monitor itself.
        others = cgroups.stat_value(procfs.read("/proc/stat"), "procs_running") - 1
        return max(used, others - sum(task.load for task in tasks))

    def _cpu_usage(self, group: Cgroup) -> _CpuUsage | None:
        used, waited = self._rate(group, "cpu", group.cpu_seconds()), self._pressure(group, "cpu")
        if used is None:
            return None
        if waited is not None and waited < _CONTENDED:
            return _CpuUsage(used, used + waited)
        # Pressure tells how long some thread waited, but not how many threads did, so count the runnable threads.
        threads = list(_threads(group))
        if waited is not None and len(threads) <= 2:  # the shepherd and one more thread
            return _CpuUsage(used, min(used + waited, len(threads)))
        runnable = _runnable(threads)
        return _CpuUsage(used, max(used, runnable, 0 if waited is None else min(1.0, used + waited)))

    def _pressure(self, group: Cgroup, resource: str) -> float | None:
        total = group.pressure_seconds(resource)
        rate = None if total is None else self._rate(group, f"{resource}.pressure", total)
        return None if rate is None else round(min(rate, 1.0), 3)

    def _rate(self, group: Cgroup, name: str, total: float) -> float | None:
        self._totals[group.path, name] = total
        earlier = self._earlier.get((group.path, name))
        return None if earlier is None else max(0.0, total - earlier) / self._elapsed_seconds


def _threads(group: Cgroup) -> Iterator[str]:
    yield from (thread for thread in group.read("cgroup.threads").split() if thread != "0")
    for child in group.children():
        yield from _threads(child)


def _runnable(threads: list[str]) -> float:
    """Estimate how many threads are runnable from a random subset, so that the cost does not grow with their number."""
    chosen = random.sample(threads, min(len(threads), _MAX_SAMPLED_THREADS))
    running = sum(procfs.read(f"/proc/{tid}/task/{tid}/stat").rpartition(") ")[2].startswith("R") for tid in chosen)
    return running * len(threads) / len(chosen) if chosen else 0.0
