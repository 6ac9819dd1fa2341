"""The keeper's decisions, on a host whose kernel files are written by the test."""

import asyncio
from pathlib import Path
from unittest.mock import AsyncMock, MagicMock

import pytest

from sojourn.system import cgroups
from sojourn.system.cgroups import Cgroup
from sojourn.text import GIB, MIB
from sojourn_migrator.keeper import memory_guard, restore
from sojourn_migrator.linux import host_memory

POD, OWN, OTHER = "sojourn/pod", "user.slice/user-1000.slice", "user.slice/user-1001.slice"


class Host:
    """A host of 256 GiB with 20 GiB available, systemd-oomd, two users, and a task of 200 GiB of the first user."""

    def __init__(self, monkeypatch, folder):
        self._now, self._scanned = 1.0, 0
        monkeypatch.setattr(cgroups, "mounts", lambda: {cgroups.UNIFIED: str(folder)})
        monkeypatch.setattr(host_memory, "read", self._read)
        for module in (host_memory, memory_guard):
            monkeypatch.setattr(module, "time", MagicMock(monotonic=lambda: self._now))
        for path, gib in {POD: 200, OWN: 8, OTHER: 8, "system.slice/systemd-oomd.service": 0}.items():
            Path(folder, path).mkdir(parents=True)
            Cgroup(path).write("cgroup.events", "populated 1")
            Cgroup(path).write("memory.stat", f"anon {gib * GIB}")
        config = MagicMock(cgroup=POD, keeper_cgroup="keepers/pod")
        config.spec.user.uid = 1000
        self.guard = memory_guard.MemoryGuard(config, MagicMock(names=set()))

    def _read(self, path):
        sizes = f"MemTotal: {256 << 20} kB\nMemAvailable: {20 << 20} kB\nSwapTotal: 0 kB\nSwapFree: 0 kB"
        return {"/proc/meminfo": sizes, "/proc/vmstat": f"pgscan_kswapd {self._scanned}"}[path]

    def pass_a_second(self, *, reclaims=True, is_leaving=False):
        self._now, self._scanned = self._now + 1, self._scanned + reclaims
        self.guard.check(is_dumped=False, is_leaving=is_leaving, is_handed_over=False, is_cancelled=False)


@pytest.fixture
def host(monkeypatch, tmp_path):
    return Host(monkeypatch, tmp_path)


@pytest.mark.parametrize(
    ("waiting", "is_at_limit", "facts", "is_killed"),
    [
        (OTHER, False, {}, True),
        (OWN, False, {}, False),
        (OTHER, True, {}, False),
        (OTHER, False, {"reclaims": False}, False),
        (OTHER, False, {"is_leaving": True}, False),
    ],
)
def test_a_guest_is_killed_only_if_another_user_waits_for_its_memory(host, waiting, is_at_limit, facts, is_killed):
    Cgroup(waiting).write("memory.pressure", "some avg10=90.00")
    for second in range(30):
        Cgroup(waiting).write("memory.events", f"high {second * is_at_limit}")
        host.pass_a_second(**facts)
    assert bool(Cgroup(POD).read("cgroup.kill")) is is_killed


def test_a_user_is_the_sole_owner_once_the_others_have_only_idle_logins(host):
    assert not host.guard.meter.is_sole_owner(1000)
    Cgroup(OTHER).write("memory.stat", f"anon {10 * MIB}")
    assert [host.guard.meter.is_sole_owner(uid) for uid in (1000, 1001, 1002)] == [True, False, False]


def test_the_limit_leaves_room_for_page_tables(host):
    Cgroup(POD).write("memory.current", 200 * GIB + 500 * MIB)
    caches = f"inactive_file {60 * MIB}\nactive_file {30 * MIB}\nslab_reclaimable {10 * MIB}"
    Cgroup(POD).write("memory.stat", f"anon {200 * GIB}\npagetables {400 * MIB}\n{caches}")
    host.pass_a_second()
    assert int(Cgroup(POD).read("memory.high")) == 200 * GIB + 400 * MIB + (20 - 3) * GIB


def test_the_guard_waits_for_criu_from_the_moment_at_which_a_restored_task_begins(monkeypatch):
    for name in ("CriuProcess", "prefault"):
        monkeypatch.setattr(restore, name, MagicMock())
    monkeypatch.setattr(restore, "LazyPages", lambda _: AsyncMock())
    monkeypatch.setattr(restore, "run_supplements", MagicMock(restore=AsyncMock()))

    async def scenario():
        begun, steps = asyncio.Event(), []

        async def slowly(step):
            for _ in range(20):
                await asyncio.sleep(0)
            steps.append(step)

        task = MagicMock(begin=lambda *_: begun.set(), link=AsyncMock(announce=lambda: slowly("announced")))
        task.children.watch.return_value = asyncio.Future()
        restoring = restore.TaskRestore(task)
        restoring._runtime, restoring._tracer = MagicMock(holds=(), locks=()), None
        restoring._criu.has_read_answer = restoring._advance_to = AsyncMock()
        restoring._clean_up = lambda: slowly("CRIU left")
        resuming = asyncio.create_task(restoring.resume())
        await asyncio.wait_for(begun.wait(), 30)
        await restoring.await_lazy_pages()
        assert steps == ["announced", "CRIU left"]
        assert await resuming is None

    asyncio.run(scenario())
