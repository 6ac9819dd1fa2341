from itertools import permutations

from sojourn_migrator.memory.pending_pages import PageRun, PendingPages
from sojourn_migrator.memory.userfaultfd import FORK, REMAP, REMOVE, UNMAP, UffdEvent

A, B, C = 100, 200, 300


def all_parts(pending):
    return pending.within(0, 1000)


def test_concurrent_calls_give_the_same_result_in_any_order():
    """One thread moves A to C, another moves B to where A was, and a third discards part of another range."""
    events = [
        UffdEvent(REMAP, A, C, 10),
        UffdEvent(UNMAP, A, A + 10, 0),
        UffdEvent(REMAP, B, A, 10),
        UffdEvent(UNMAP, B, B + 10, 0),
        UffdEvent(REMOVE, 502, 504, 0),
    ]
    for order in permutations(events):
        pending = PendingPages([PageRun(A, A, 10), PageRun(B, B, 10), PageRun(500, 500, 6)])
        pending.apply_events(order)
        assert all_parts(pending) == [PageRun(A, B, 10), PageRun(C, A, 10), PageRun(500, 500, 2), PageRun(504, 504, 2)]


def test_a_remap_drops_all_pending_pages_at_its_target():
    pending = PendingPages([PageRun(A, A, 4), PageRun(B, B, 10)])
    pending.apply_events([UffdEvent(REMAP, A, B, 10)])
    assert all_parts(pending) == [PageRun(B, A, 4)]


def test_a_child_gets_its_own_copy_of_the_pending_pages():
    pending = PendingPages([PageRun(A, A, 10)])
    ((fd, child),) = pending.apply_events([UffdEvent(FORK, 7, 0, 0)])
    pending.remove(0, 1000)
    assert (fd, all_parts(child), bool(pending)) == (7, [PageRun(A, A, 10)], False)


def test_loading_continues_from_the_last_page_fault():
    pending = PendingPages([PageRun(A, A, 10), PageRun(B, B, 10), PageRun(C, C, 10)])
    assert pending.next_parts(B + 4, 9) == [PageRun(B + 4, B + 4, 6), PageRun(C, C, 3)]
    assert pending.next_parts(C + 10, 5) == [PageRun(A, A, 5)]
