"""The levels of memory at which guests give way, compared with those at which systemd-oomd kills."""

import pytest

from sojourn.config.schema import DEFAULT_MEMORY_RESERVE_BYTES
from sojourn.system import zfs
from sojourn.text import GIB, MIB
from sojourn_migrator.linux import oomd
from sojourn_migrator.linux.host_memory import HostMemory

OWNER = {"owner_bytes": 8 * GIB}
OOMD = OWNER | {"has_oomd": True}
SWAP_RULE = OOMD | {"oomd_watches_swap": True, "swap_bytes": 2 * GIB}


def test_a_host_without_an_owners_programs_keeps_only_the_default_reserve():
    memory = HostMemory(256 * GIB, 200 * MIB, swap_bytes=GIB)
    assert (memory.is_short, memory.wanted_bytes) == (False, DEFAULT_MEMORY_RESERVE_BYTES)


@pytest.mark.parametrize(
    ("owner_mib", "swap_free_mib", "is_short"), [(20, 32768, False), (20, 8, True), (99, 32768, True)]
)
def test_swap_counts_as_available_without_an_owners_programs(owner_mib, swap_free_mib, is_short):
    memory = HostMemory(64 * GIB, 10 * MIB, owner_mib * MIB, 0.9, 32 * GIB, swap_free_mib * MIB)
    assert (memory.is_short, memory.is_exhausted, memory.growth_bytes < 31 * GIB) == (is_short,) * 3


@pytest.mark.parametrize("facts", [{}, OWNER, SWAP_RULE])
def test_a_guest_is_asked_to_leave_then_slowed_then_frozen_and_only_then_killed(facts):
    falling = [HostMemory(16 * GIB, available, **facts) for available in range(4 * GIB, -1, -4 * MIB)]
    stages = [
        (one.available_bytes < one.wanted_bytes, one.is_short, one.growth_bytes < 0, one.is_exhausted)
        for one in falling
    ]
    assert list(dict.fromkeys(stages)) == [(True,) * count + (False,) * (4 - count) for count in range(5)]
    assert all(one.is_exhausted for one in falling if one.seconds_to_kill(GIB) is not None)


@pytest.mark.parametrize(
    ("facts", "available", "swap_free", "expected"),
    [
        (SWAP_RULE, 19, 0.6, (False, None)),
        (SWAP_RULE, 18, 0.6, (True, None)),
        (SWAP_RULE, 13, 0.6, (True, None)),
        (SWAP_RULE, 13, 0.25, (True, None)),
        (SWAP_RULE, 12.85, 0.25, (True, 0)),
        (SWAP_RULE | {"zfs_bytes": 50 * GIB}, 62.85, 0.25, (True, 0)),
        (SWAP_RULE | {"owner_bytes": 0}, 12, 0, (True, None)),
        (SWAP_RULE | {"oomd_watches_swap": False}, 12, 0, (False, None)),
        (SWAP_RULE | {"swap_bytes": 0}, 12, 0, (False, None)),
    ],
)
def test_guests_leave_well_before_the_swap_rule_acts_and_are_killed_just_before(facts, available, swap_free, expected):
    memory = HostMemory(128 * GIB, int(available * GIB), swap_free_bytes=int(swap_free * GIB), **facts)
    assert (memory.is_short, memory.seconds_to_kill(50 * GIB)) == expected


@pytest.mark.parametrize(
    ("facts", "available", "pressure", "expected"),
    [
        (OOMD, 20, 0.1, (False, None)),
        (OOMD, 20, 0.3, (True, None)),
        (OOMD, 20, 0.41, (True, 12)),
        (OWNER, 20, 0.9, (True, None)),
        (OOMD, 60, 0.41, (True, None)),
        (OOMD, 70, 0.9, (False, None)),
    ],
)
def test_pressure_kills_only_where_oomd_runs_and_memory_is_low(facts, available, pressure, expected):
    memory = HostMemory(256 * GIB, available * GIB, owner_pressure=pressure, **facts)
    assert (memory.is_short, memory.seconds_to_kill(190 * GIB)) == expected


def test_a_tiny_guest_is_spared_and_a_leaving_one_until_memory_is_exhausted():
    low, exhausted = (HostMemory(256 * GIB, left, owner_pressure=0.9, **OOMD) for left in (20 * GIB, 900 * MIB))
    assert exhausted.seconds_to_kill(2 * GIB) is None
    assert [one.seconds_to_kill(190 * GIB, is_leaving=True) for one in (low, exhausted)] == [None, 12]


@pytest.mark.parametrize(("facts", "expected"), [(OWNER, [2, 1, 0]), ({}, [4, 3, 1])])
def test_guests_leave_half_of_the_swap_to_an_owner(facts, expected):
    hosts = [HostMemory(GIB, GIB, swap_bytes=4 * GIB, swap_free_bytes=free * GIB, **facts) for free in (4, 3, 1)]
    assert [host.guest_swap_bytes / GIB for host in hosts] == expected


@pytest.mark.parametrize(
    ("listed", "expected"), [("", False), ("\tPath: /\n\t\tSwap Usage: (see System Context)\n", True)]
)
def test_the_swap_rule_is_on_only_if_oomd_lists_a_cgroup_for_it(listed, expected):
    dump = f"Dry Run: no\nSwap Monitored CGroups:\n{listed}Memory Pressure Monitored CGroups:\n\tPath: /user.slice\n"
    assert oomd.lists_swap_cgroup(dump) is expected


@pytest.mark.parametrize(("size", "expected"), [(30 * GIB, 28 * GIB), (GIB, 0)])
def test_the_cache_of_zfs_is_available_above_its_least_size(tmp_path, size, expected):
    path, rows = tmp_path / "arcstats", {"c_min": 2 * GIB, "c_max": 32 * GIB, "size": size, "l2_size": 99 * GIB}
    assert zfs.reclaimable_bytes(str(path)) == 0
    path.write_text("".join(f"{name:31} {4:<4} {value}\n" for name, value in rows.items()))
    assert zfs.reclaimable_bytes(str(path)) == expected
