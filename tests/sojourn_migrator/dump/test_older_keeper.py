"""The migrator's own freeze of a task, in real cgroups. tests/cluster/test_upgrading.py has a real older keeper."""

import asyncio
import multiprocessing
import os
import secrets
import signal
import subprocess
from types import SimpleNamespace

import pytest

from sojourn.model.reasons import Reason
from sojourn.system.cgroups import Cgroup, stat_value
from sojourn_migrator.dump import older_keeper
from sojourn_migrator.inspection.open_files import OpenResources
from sojourn_migrator.messages import keeper
from sojourn_migrator.refusal import Refusal
from tests.cluster.lab import until
from tests.sojourn.rpc.test_zmq_transport import in_a_loop


@pytest.fixture
def handle():
    """Return a task's handle whose keeper reports `holds`, and answers `AwaitStop` once `stopped` is set."""

    async def call(request, _=None):
        if isinstance(request, keeper.AwaitStop):
            await handle.stopped.wait()
        return keeper.KeeperStatus(True, handle.holds, 0.0)

    root = Cgroup(f"sojourn-test-{secrets.token_hex(4)}")
    handle = SimpleNamespace(cgroup=root / "task", keeper_cgroup=root / "keeper", call=call, holds=())
    handle.stopped = asyncio.Event()
    for group in (handle.cgroup, handle.keeper_cgroup):
        group.create(controllers=())
    with subprocess.Popen(["sleep", "infinity"]) as task:
        handle.cgroup.write("cgroup.procs", task.pid)
        yield handle
        root.kill()
    until(lambda: not root.populated(), "the cgroups to empty")
    root.remove()


def is_frozen(handle):
    return bool(stat_value(handle.cgroup.read("cgroup.events"), "frozen"))


@in_a_loop
async def test_the_task_stands_still_from_the_last_inspection_until_criu_has_it(handle):
    seen = []

    async def inspect():
        seen.append(is_frozen(handle))
        return OpenResources()

    await older_keeper.check_and_hold(handle, inspect)
    assert (seen, is_frozen(handle)) == ([False, True], True)
    handle.stopped.set()
    await asyncio.to_thread(until, lambda: not (is_frozen(handle) or handle.keeper_cgroup.populated()), "the thaw")


@pytest.mark.parametrize("holds", [(), (keeper.LEASE_HOLD,)])
@in_a_loop
async def test_a_refused_task_runs_on_unless_its_keeper_has_held_it_meanwhile(handle, holds):
    async def inspect():
        if not is_frozen(handle):
            return OpenResources()
        handle.holds = holds
        return OpenResources(obstacles=[Reason("older-keeper", "It has begun to sleep.")])

    with pytest.raises(Refusal):
        await older_keeper.check_and_hold(handle, inspect)
    assert handle.cgroup.read("cgroup.freeze").strip() == ("1" if holds else "0")


def test_the_task_runs_on_if_the_migrator_dies(handle):
    async def inspect():
        if is_frozen(handle):
            os.kill(os.getpid(), signal.SIGKILL)
        return OpenResources()

    context = multiprocessing.get_context("fork")
    migrator = context.Process(target=lambda: asyncio.run(older_keeper.check_and_hold(handle, inspect)))
    migrator.start()
    migrator.join()
    assert migrator.exitcode == -signal.SIGKILL
    until(lambda: not is_frozen(handle), "the thaw")
