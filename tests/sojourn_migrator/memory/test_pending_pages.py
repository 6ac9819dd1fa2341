from itertools import permutations

from sojourn_migrator.memory.pending_pages import Part, PendingPages
from sojourn_migrator.memory.userfaultfd import FORK, REMAP, REMOVE, UNMAP, Message

A, B, C = 100, 200, 300


def owed(debt):
    return debt.within(0, 1000)


def test_calls_under_way_at_once_come_to_the_same_in_any_order():
    """One thread moves A to C, another B to where A was, and a third discards part of something else."""
    events = [
        Message(REMAP, A, C, 10),
        Message(UNMAP, A, A + 10, 0),
        Message(REMAP, B, A, 10),
        Message(UNMAP, B, B + 10, 0),
        Message(REMOVE, 502, 504, 0),
    ]
    for order in permutations(events):
        debt = PendingPages([Part(A, A, 10), Part(B, B, 10), Part(500, 500, 6)])
        debt.follow(order)
        assert owed(debt) == [Part(A, B, 10), Part(C, A, 10), Part(500, 500, 2), Part(504, 504, 2)]


def test_what_is_remapped_over_is_gone_even_where_nothing_takes_its_place():
    debt = PendingPages([Part(A, A, 4), Part(B, B, 10)])
    debt.follow([Message(REMAP, A, B, 10)])
    assert owed(debt) == [Part(B, A, 4)]


def test_a_child_is_owed_the_same_and_has_its_own_account():
    debt = PendingPages([Part(A, A, 10)])
    ((fd, child),) = debt.follow([Message(FORK, 7, 0, 0)])
    debt.remove(0, 1000)
    assert (fd, owed(child), bool(debt)) == (7, [Part(A, A, 10)], False)


def test_filling_goes_on_from_where_the_task_last_waited():
    debt = PendingPages([Part(A, A, 10), Part(B, B, 10), Part(C, C, 10)])
    assert debt.next_parts(B + 4, 9) == [Part(B + 4, B + 4, 6), Part(C, C, 3)]
    assert debt.next_parts(C + 10, 5) == [Part(A, A, 5)]
