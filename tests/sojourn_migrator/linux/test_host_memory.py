"""The levels of memory at which guests give way, compared with those at which systemd-oomd kills."""

import pytest

from sojourn.config.schema import DEFAULT_MEMORY_RESERVE_BYTES
from sojourn.text import GIB, MIB
from sojourn_migrator.linux.host_memory import HostMemory


def test_a_host_without_an_owners_programs_keeps_only_the_default_reserve():
    memory = HostMemory(256 * GIB, 200 * MIB, swap_bytes=GIB)
    assert (memory.is_short, memory.seconds_to_kill, memory.wanted_bytes) == (False, None, DEFAULT_MEMORY_RESERVE_BYTES)


@pytest.mark.parametrize("facts", [{}, {"owner_bytes": 8 * GIB}, {"has_oomd": True, "swap_bytes": GIB}])
def test_a_guest_is_asked_to_leave_then_slowed_then_frozen_and_only_then_killed(facts):
    falling = [HostMemory(16 * GIB, available, **facts) for available in range(4 * GIB, -1, -4 * MIB)]
    stages = [
        (one.available_bytes < one.wanted_bytes, one.is_short, one.growth_bytes < 0, one.is_exhausted)
        for one in falling
    ]
    assert list(dict.fromkeys(stages)) == [(True,) * count + (False,) * (4 - count) for count in range(5)]
    assert all(one.is_exhausted for one in falling if one.seconds_to_kill is not None)


@pytest.mark.parametrize(("has_oomd", "seconds"), [(True, 0), (False, None)])
def test_guests_are_killed_for_full_swap_just_before_oomd_would_act_and_only_where_it_runs(has_oomd, seconds):
    memory = HostMemory(100 * GIB, int(10.5 * GIB), swap_bytes=100 * MIB, swap_free_bytes=11 * MIB, has_oomd=has_oomd)
    assert memory.seconds_to_kill == seconds


@pytest.mark.parametrize(
    ("available", "pressure", "expected"),
    [(2, 0.1, (False, None)), (2, 0.3, (True, None)), (2, 0.45, (True, 12)), (8, 0.9, (False, None))],
)
def test_the_owners_pressure_counts_only_while_memory_is_low(available, pressure, expected):
    memory = HostMemory(16 * GIB, available * GIB, owner_pressure=pressure)
    assert (memory.is_short, memory.seconds_to_kill) == expected


def test_guests_fill_at_most_half_of_the_swap():
    rooms = [
        HostMemory(GIB, GIB, swap_bytes=4 * GIB, swap_free_bytes=free * GIB).guest_swap_bytes for free in (4, 3, 1)
    ]
    assert rooms == [2 * GIB, GIB, 0]
