"""Keeps a task from gaining new state between its last inspection and its dump by a keeper that cannot save that.

A dump by an older keeper cuts a timed wait short even if it is rolled back, so an inspection after the dump comes too
late. Such a keeper has no request that holds the task until CRIU has stopped it, so the migrator freezes the task's
cgroup itself.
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

_FREEZING_SECONDS = 1.0  # A process that does not freeze in this time is stuck in the kernel, and begins no wait.
# This shell command runs beside the keeper. It thaws the task when it gets a line, or the migrator dies or stalls.
_GUARD = f'timeout {keeper.KEEPALIVE_SECONDS:g} head -n1 >/dev/null; echo 0 >"$1/cgroup.freeze"'


async def check_and_hold(
    handle: TaskHandle,
    inspect: Callable[[], Awaitable[OpenResources]],
    on_freeze: Callable[[float], None] = lambda _: None,
) -> None:
    """Raise the obstacles that `inspect` finds. If there are none, keep the task frozen until CRIU has stopped it."""
    if obstacles := (await inspect()).obstacles:  # A task that can be refused while it runs is not frozen at all.
        raise Refusal(obstacles)
    await handle.call(keeper.Throttle(1.0))  # Otherwise the keeper's throttling would thaw the task.
    if await _has_holds(handle):
        on_freeze(time.monotonic())
        return
    command = "sh", "-c", _GUARD, "sh", handle.cgroup.folder()
    guard = await asyncio.create_subprocess_exec(*command, stdin=subprocess.PIPE, start_new_session=True)
    try:
        handle.keeper_cgroup.write("cgroup.procs", guard.pid)
        handle.cgroup.write("cgroup.freeze", 1)
        on_freeze(time.monotonic())
        deadline = time.monotonic() + _FREEZING_SECONDS
        while not stat_value(handle.cgroup.read("cgroup.events"), "frozen") and time.monotonic() < deadline:
            await asyncio.sleep(0.001)
        if obstacles := (await inspect()).obstacles:
            raise Refusal(obstacles)
    except BaseException:
        await asyncio.shield(spawn(_give_up(handle, guard)))
        raise
    spawn(_thaw_once_stopped(handle, guard))


async def _thaw_once_stopped(handle: TaskHandle, guard: asyncio.subprocess.Process) -> None:
    """Thaw the task once CRIU has stopped it. CRIU can stop a frozen task, but cannot run its own code in one."""
    with suppress(SojournError):
        await handle.call(keeper.AwaitStop(), keeper.KEEPALIVE_SECONDS)
    await guard.communicate(b"\n")


async def _give_up(handle: TaskHandle, guard: asyncio.subprocess.Process) -> None:
    await guard.communicate(b"\n")
    with suppress(SojournError, OSError):  # The task has ended.
        if await _has_holds(handle):  # The keeper may have placed a hold meanwhile.
            handle.cgroup.write("cgroup.freeze", 1)


async def _has_holds(handle: TaskHandle) -> bool:
    return bool((await handle.call(keeper.GetStatus())).holds)
