from itertools import permutations

from sojourn_migrator.memory.pending_pages import Part, PendingPages
from sojourn_migrator.memory.userfaultfd import FORK, REMAP, REMOVE, UNMAP, Message

A, B, C = 100, 200, 300


def all_parts(pending):
    return pending.within(0, 1000)


def test_concurrent_calls_give_the_same_result_in_any_order():
    """One thread moves A to C, another moves B to where A was, and a third discards part of another range."""
    events = [
        Message(REMAP, A, C, 10),
        Message(UNMAP, A, A + 10, 0),
        Message(REMAP, B, A, 10),
        Message(UNMAP, B, B + 10, 0),
        Message(REMOVE, 502, 504, 0),
    ]
    for order in permutations(events):
        pending = PendingPages([Part(A, A, 10), Part(B, B, 10), Part(500, 500, 6)])
        pending.follow(order)
        assert all_parts(pending) == [Part(A, B, 10), Part(C, A, 10), Part(500, 500, 2), Part(504, 504, 2)]


def test_a_remap_drops_all_pending_pages_at_its_target():
    pending = PendingPages([Part(A, A, 4), Part(B, B, 10)])
    pending.follow([Message(REMAP, A, B, 10)])
    assert all_parts(pending) == [Part(B, A, 4)]


def test_a_child_gets_its_own_copy_of_the_pending_pages():
    pending = PendingPages([Part(A, A, 10)])
    ((fd, child),) = pending.follow([Message(FORK, 7, 0, 0)])
    pending.remove(0, 1000)
    assert (fd, all_parts(child), bool(pending)) == (7, [Part(A, A, 10)], False)


def test_loading_continues_from_the_last_page_fault():
    pending = PendingPages([Part(A, A, 10), Part(B, B, 10), Part(C, C, 10)])
    assert pending.next_parts(B + 4, 9) == [Part(B + 4, B + 4, 6), Part(C, C, 3)]
    assert pending.next_parts(C + 10, 5) == [Part(A, A, 5)]
