from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sojourn_migrator.linux.ranges import Ranges, split_aligned

POINTS = st.integers(0, 40)
STEPS = st.lists(st.tuples(st.booleans(), POINTS, POINTS), max_size=12)


def ranges_and_set(steps):
    ranges, points = Ranges(), set()
    for adds, start, end in steps:
        (ranges.add if adds else ranges.remove)(start, end)
        (points.update if adds else points.difference_update)(range(start, end))
    return ranges, points


def runs(points):
    starts, ends = (sorted(point for point in points if point + step not in points) for step in (-1, 1))
    return [(start, end + 1) for start, end in zip(starts, ends, strict=True)]


@settings(derandomize=True, deadline=None, max_examples=300, database=None, suppress_health_check=list(HealthCheck))
@given(STEPS, STEPS, POINTS, POINTS)
def test_ranges_behave_as_a_set_of_points_and_use_the_fewest_runs(first, second, start, end):
    (one, these), (other, those) = ranges_and_set(first), ranges_and_set(second)
    assert (list(Ranges.load(one.dump())), one.size_bytes, bool(one)) == (runs(these), len(these), bool(these))
    assert list(one & other) == runs(these & those)
    assert list(one - other) == runs(these - those)
    assert list(one | other) == runs(these | those)
    assert one.within(start, end) == runs(these & set(range(start, end)))
    assert one.within(start, end, 2) == one.within(start, end)[:2]


def test_ranges_are_split_at_every_multiple_of_the_step():
    assert list(split_aligned([(3, 17), (24, 32)], 8)) == [(3, 8), (8, 16), (16, 17), (24, 32)]
