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
def pod():
    """Its keeper answers with `holds`, and says that CRIU has stopped the task once `stopped` is set."""

    async def call(ask, _=None):
        if isinstance(ask, keeper.AwaitStop):
            await pod.stopped.wait()
        return keeper.KeeperStatus(True, pod.holds, 0.0)

    root = Cgroup(f"sojourn-test-{secrets.token_hex(4)}")
    pod = SimpleNamespace(cgroup=root / "task", keeper_cgroup=root / "keeper", call=call, holds=())
    pod.stopped = asyncio.Event()
    for group in (pod.cgroup, pod.keeper_cgroup):
        group.create(controllers=())
    with subprocess.Popen(["sleep", "infinity"]) as task:
        pod.cgroup.write("cgroup.procs", task.pid)
        yield pod
        root.kill()
    until(lambda: not root.populated(), "the cgroups to empty")
    root.remove()


def is_frozen(pod):
    return bool(stat_value(pod.cgroup.read("cgroup.events"), "frozen"))


@in_a_loop
async def test_the_task_stands_still_from_the_last_look_until_criu_has_it(pod):
    seen = []

    async def look():
        seen.append(is_frozen(pod))
        return OpenResources()

    await older_keeper.check_and_hold(pod, look)
    assert (seen, is_frozen(pod)) == ([False, True], True)
    pod.stopped.set()
    await asyncio.to_thread(until, lambda: not (is_frozen(pod) or pod.keeper_cgroup.populated()), "the thaw")


@pytest.mark.parametrize("holds", [(), (keeper.LEASE_HOLD,)])
@in_a_loop
async def test_a_refused_task_runs_on_unless_its_keeper_has_held_it_meanwhile(pod, holds):
    async def look():
        if not is_frozen(pod):
            return OpenResources()
        pod.holds = holds
        return OpenResources(obstacles=[Reason("older-keeper", "It has begun to sleep.")])

    with pytest.raises(Refusal):
        await older_keeper.check_and_hold(pod, look)
    assert pod.cgroup.read("cgroup.freeze").strip() == ("1" if holds else "0")


def test_the_task_runs_on_if_the_migrator_dies(pod):
    async def look():
        if is_frozen(pod):
            os.kill(os.getpid(), signal.SIGKILL)
        return OpenResources()

    context = multiprocessing.get_context("fork")
    migrator = context.Process(target=lambda: asyncio.run(older_keeper.check_and_hold(pod, look)))
    migrator.start()
    migrator.join()
    assert migrator.exitcode == -signal.SIGKILL
    until(lambda: not is_frozen(pod), "the thaw")
