"""Keeps a task from gaining new state between the last look at it and its dump by a keeper that could not save that.

The dump of an older keeper cuts a timed wait short even if it is rolled back, so to look afterwards is too late. Such a
keeper has no request that holds the task until CRIU has it, and so the migrator freezes the task's cgroup itself.
"""

import asyncio
import subprocess
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from sojourn.background import spawn
from sojourn.errors import SojournError
from sojourn.system.cgroups import stat_value
from sojourn_migrator.inspection.open_files import OpenResources
from sojourn_migrator.messages import keeper
from sojourn_migrator.refusal import Refusal
from sojourn_migrator.tasks.handle import TaskHandle

_FREEZING_SECONDS = 1.0  # a process that is stuck in the kernel begins no wait either
# It runs beside the keeper, and thaws the task when it gets a line, or when the migrator dies or stalls.
_GUARD = f'timeout {keeper.KEEPALIVE_SECONDS:g} head -n1 >/dev/null; echo 0 >"$1/cgroup.freeze"'


async def check_and_hold(pod: TaskHandle, look: Callable[[], Awaitable[OpenResources]]) -> None:
    """Raise the obstacles that `look` finds. Without any, the task runs no more until the next dump has stopped it."""
    if obstacles := (await look()).obstacles:  # a task that can be refused as it runs is not frozen at all
        raise Refusal(obstacles)
    await pod.call(keeper.Throttle(1.0))  # or the keeper's pacing would thaw it
    if await _has_holds(pod):
        return
    command = "sh", "-c", _GUARD, "sh", pod.cgroup.folder()
    guard = await asyncio.create_subprocess_exec(*command, stdin=subprocess.PIPE, start_new_session=True)
    try:
        pod.keeper_cgroup.write("cgroup.procs", guard.pid)
        pod.cgroup.write("cgroup.freeze", 1)
        deadline = time.monotonic() + _FREEZING_SECONDS
        while not stat_value(pod.cgroup.read("cgroup.events"), "frozen") and time.monotonic() < deadline:
            await asyncio.sleep(0.001)
        if obstacles := (await look()).obstacles:
            raise Refusal(obstacles)
    except BaseException:
        await asyncio.shield(spawn(_give_up(pod, guard)))
        raise
    spawn(_thaw_once_stopped(pod, guard))


async def _thaw_once_stopped(pod: TaskHandle, guard: asyncio.subprocess.Process) -> None:
    """CRIU can stop a frozen task, but then needs it thawed, to run its own code in it."""
    with suppress(SojournError):
        await pod.call(keeper.AwaitStop(), keeper.KEEPALIVE_SECONDS)
    await guard.communicate(b"\n")


async def _give_up(pod: TaskHandle, guard: asyncio.subprocess.Process) -> None:
    await guard.communicate(b"\n")
    with suppress(SojournError, OSError):  # the task has ended
        if await _has_holds(pod):  # the keeper may have placed one meanwhile
            pod.cgroup.write("cgroup.freeze", 1)


async def _has_holds(pod: TaskHandle) -> bool:
    return bool((await pod.call(keeper.GetStatus())).holds)
