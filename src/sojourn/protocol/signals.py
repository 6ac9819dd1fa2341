"""Which notices a task heeds, and what each does to its holds and to a move that is under way.

The task's keeper sends the signals and works the freezer.
"""

import signal
from collections import deque
from collections.abc import Iterable
from typing import Protocol

from sojourn.errors import Kind
from sojourn.model.reasons import Reason
from sojourn.model.signals import OWNER_HOLD, SUSPEND_HOLD, Notice, Verb

LOCK_HOLD = "lock"
DOUBT_HOLD = "doubt"  # this copy may be stale; the hold does not travel
RESTORE_HOLD = "restore"  # until the rest of its job is back too

PLACES = {Verb.SUSPEND: SUSPEND_HOLD, Verb.YIELD: OWNER_HOLD}
LIFTS = {
    Verb.RESUME: (SUSPEND_HOLD, RESTORE_HOLD, DOUBT_HOLD),
    Verb.RETURN: (OWNER_HOLD,),
    Verb.RELEASE: (RESTORE_HOLD,),
    Verb.CANCEL: (LOCK_HOLD, SUSPEND_HOLD, RESTORE_HOLD, OWNER_HOLD, DOUBT_HOLD),  # so it can use its vacate time
}


class Memory(Protocol):
    tokens: deque[int]  # of the last notices; they travel with the task
    told_directly_at: float


def cause_to_abort(notices: Iterable[Notice]) -> Reason | None:
    """Return why these notices end a move or a checkpoint, if they do.

    A cancel that only makes room does not, since the move or the checkpoint makes that room and loses no work.
    """
    for notice in notices:
        if notice.verb is Verb.SUSPEND:
            return Reason(Kind.ABORTED, "The task was suspended meanwhile.")
        if notice.verb is Verb.CANCEL and not notice.vacates:
            return Reason(Kind.ABORTED, "The task was cancelled meanwhile.")
        if notice.signal == signal.SIGKILL:
            return Reason(Kind.ABORTED, "The task was sent SIGKILL meanwhile.")
    return None


def suit_the_rounds(notices: Iterable[Notice]) -> bool:
    """Return whether a task may have these notices while it is being copied ahead, with its move going on."""
    return all(notice.verb in (Verb.SIGNAL, Verb.RESUME) and notice.signal != signal.SIGKILL for notice in notices)


def kills_all(notice: Notice) -> bool:
    to_all = notice.verb is Verb.CANCEL or (notice.verb is Verb.SIGNAL and not notice.first_only)
    return to_all and notice.signal == signal.SIGKILL


def heed(memory: Memory, notice: Notice, wall_time: float) -> bool:
    """Notes it down. False for one that the task has had before, or that a later word has overtaken."""
    if notice.token in memory.tokens:
        return False
    memory.tokens.append(notice.token)
    if notice.verb not in (Verb.SUSPEND, Verb.RESUME):
        return True
    if notice.kept_since is None:  # it came directly, with the balancer down, and overtakes what that still keeps
        memory.told_directly_at = wall_time
        return True
    return notice.kept_since >= memory.told_directly_at
