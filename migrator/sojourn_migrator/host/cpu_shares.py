"""Shares the host's processor time between users, and then between each user's tasks, through the pods' CPU weights.

The pods' cgroups are siblings, and the weights of one user's busy pods add up to the same total for every user. A
cgroup for each user would need no measuring, but a pod that is running cannot be put below one. A scheduling class is
no use either, because it would travel with the threads in a move.
"""

import math
import os
import random
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

from sojourn.system import cgroups, procfs
from sojourn.system.cgroups import MAX_CPU_WEIGHT, Cgroup
from sojourn_migrator.host.guest_priority import FULL
from sojourn_migrator.tasks.task import Task

_BUSY = 0.05  # Below this activity, a task's threads are not looked at.
_MAX_SAMPLED_THREADS = 16
_LEAST_INTERVAL_SECONDS = 0.2
_LONGEST_INTERVAL_SECONDS = 1.0  # After a longer one the task has rested, and has run only at its end.
_TOLERANCE = 0.02  # A smaller change of a weight is not written.
_NICE_STEP, _IDLE_CLASS_FACTOR = 1.25, 3 / 1024  # These are the kernel's own figures for threads.
_STATE, _NICE, _POLICY = 0, 16, 38  # the places of these fields in a thread's stat file, after its name


class Demand(NamedTuple):
    """How much one task wants the processor."""

    uid: int
    cpus: float  # its `--cpus`
    activity: float = 1.0  # the share of the time in which it had a thread that ran or waited to run
    priority: float = 1.0  # the weight of its busy threads, where 1 is that of a thread without `nice`

    @property
    def claim(self) -> float:
        return self.cpus * self.priority


def divide(demands: Sequence[Demand]) -> list[float]:
    """Return each task's weight, where 1 is a whole user's. An idle task gets what it would have if it were busy."""
    claimed, priorities = defaultdict[int, float](float), defaultdict[int, float](float)
    for one in demands:
        claimed[one.uid] += one.activity * one.claim
        priorities[one.uid] = max(priorities[one.uid], one.priority if one.activity >= _BUSY else 0.0)
    return [
        max(priorities[one.uid], one.priority) * one.claim / (claimed[one.uid] + (1 - one.activity) * one.claim)
        for one in demands
    ]


def joint_weight(demands: Sequence[Demand]) -> float:
    """Return the weight of all tasks together. It is that of one of their threads, so the owner loses nothing by it."""
    return max((one.priority for one in demands if one.activity >= _BUSY), default=1.0)


class _Reading(NamedTuple):
    at: float
    wanted_seconds: float  # the time that the pod has run, plus the time that it has waited to run
    demand: Demand
    is_measured: bool  # A task counts as busy until it has been measured.


class CpuShares:
    """Measures the tasks' demands, and sets the weights of their cgroups and of the cgroup that contains them all."""

    def __init__(self, pods: Cgroup) -> None:
        self._pods = pods
        self._readings = WeakKeyDictionary[Task, _Reading]()
        self._weights: dict[Cgroup, float] = {}
        self._is_released = False

    def apply(self, tasks: Sequence[Task], lowered: Mapping[Cgroup, float]) -> None:
        """Set the weights of these tasks, which have processes. `lowered` has the priority of all that must give way.

        A task that rests is not among them, and keeps its last weight until it runs again.
        """
        tasks = [task for task in tasks if task.handle.cgroup.populated()]
        readings = [self._measure(task) for task in tasks]
        self._readings.update(zip(tasks, readings, strict=True))
        demands = [reading.demand for reading in readings]
        is_shared = any(one.demand.uid != 0 and one.is_measured and one.demand.activity > 0.5 for one in readings)
        for task, demand in zip(tasks, demands, strict=True):
            # Root may start real-time threads, which some kernels allow in no cpu cgroup.
            is_exempt = demand.uid == 0 and cgroups.bars_real_time() and not is_shared
            if task.handle.cgroup in lowered or (demand.activity >= _BUSY and not is_exempt):
                self._control(task.handle.cgroup)
        # A weight counts only among siblings, and the owner's programs are siblings of all the pods together.
        weights = {self._pods: joint_weight(demands) * max(lowered.values(), default=FULL)}
        for task, weight in zip(tasks, divide(demands), strict=True):
            weights[task.handle.cgroup] = MAX_CPU_WEIGHT * weight * lowered.get(task.handle.cgroup, FULL)
        for group, weight in weights.items():
            if math.isclose(weight, self._weights.get(group, -1.0), rel_tol=_TOLERANCE):
                weights[group] = self._weights[group]
            else:
                group.set_cpu_weight(weight)
        self._weights, self._is_released = weights, False

    def release(self) -> None:
        """Take the cpu controller off a host without pods. Under cgroup v2 it stays on where anything else uses it."""
        if self._is_released:
            return
        self._pods.set_cpu_weight(FULL)
        if "cpu" not in cgroups.mounts():
            with suppress(FileNotFoundError):  # No task has run yet.
                self._pods.write("cgroup.subtree_control", "-cpu")
            for group in self._pods.parent.with_ancestors():
                group.release("cpu")
        for folder, _, _ in os.walk(self._pods.folder("cpu"), topdown=False) if "cpu" in cgroups.mounts() else ():
            with suppress(OSError):
                os.rmdir(folder)
        self._readings.clear()
        self._weights, self._is_released = {}, True

    def _control(self, pod: Cgroup) -> None:
        """Put a pod's processes under the cpu controller. Those of root, and of version 0.1.0, can begin without it."""
        if not pod.read("cpu.shares" if "cpu" in cgroups.mounts() else "cpu.weight", "cpu"):
            with suppress(OSError):
                pod.create(("cpu",))
            self._weights.clear()
        if "cpu" in cgroups.mounts():  # Under cgroup v1, that is a separate hierarchy.
            for pid in set(pod.processes()) - set(map(int, pod.read("cgroup.procs", "cpu").split())):
                with suppress(OSError):  # The process has ended, or is a real-time process.
                    pod.write("cgroup.procs", pid, "cpu")

    def _measure(self, task: Task) -> _Reading:
        pod, now, last = task.handle.cgroup, time.monotonic(), self._readings.get(task)
        if last and now - last.at < _LEAST_INTERVAL_SECONDS:
            return last
        waited_seconds = pod.pressure_seconds("cpu")
        wanted_seconds = pod.cpu_seconds() + (waited_seconds or 0.0)
        demand = last.demand if last else Demand(task.spec.user.uid, task.spec.cpus)
        seconds = min(now - last.at, _LONGEST_INTERVAL_SECONDS) if last else 0.0
        activity = min(1.0, (wanted_seconds - last.wanted_seconds) / seconds) if last else 1.0
        if (activity >= _BUSY or waited_seconds is None) and (priorities := _runnable_priorities(pod)):
            # Without pressure files, a task that gets little time would seem to want little.
            demand, activity = demand._replace(priority=max(priorities)), activity if waited_seconds else 1.0
        demand = demand._replace(activity=0.0 if task.status.holds else activity)
        return _Reading(now, wanted_seconds, demand, is_measured=last is not None)


def _runnable_priorities(pod: Cgroup) -> list[float]:
    """Return the weights of the runnable threads among a random few, as shares of the default and at most 1."""
    threads = pod.read("cgroup.threads").split()
    chosen = random.sample(threads, min(len(threads), _MAX_SAMPLED_THREADS))
    stats = (procfs.read(f"/proc/{thread}/task/{thread}/stat").rpartition(") ")[2].split() for thread in chosen)
    return [
        _IDLE_CLASS_FACTOR if int(stat[_POLICY]) == os.SCHED_IDLE else _NICE_STEP ** -max(0, int(stat[_NICE]))
        for stat in stats
        if stat and stat[_STATE] == "R"
    ]
