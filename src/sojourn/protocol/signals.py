"""Which notices a task heeds, and what each does to its holds and to a move that is under way.

The task's keeper sends the signals and works the freezer.
"""

import signal
from collections import deque
from collections.abc import Iterable
from typing import Protocol

from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.signals import OWNER_HOLD, SUSPEND_HOLD, SignalAction, SignalRequest

LOCK_HOLD = "lock"
DOUBT_HOLD = "doubt"  # this copy may be stale; the hold does not travel
RESTORE_HOLD = "restore"  # until the rest of its job is back too

HOLD_PLACED_BY = {SignalAction.SUSPEND: SUSPEND_HOLD, SignalAction.YIELD: OWNER_HOLD}
HOLDS_LIFTED_BY = {
    SignalAction.RESUME: (SUSPEND_HOLD, RESTORE_HOLD, DOUBT_HOLD),
    SignalAction.RETURN: (OWNER_HOLD,),
    SignalAction.RELEASE: (RESTORE_HOLD,),
    SignalAction.CANCEL: (
        LOCK_HOLD,
        SUSPEND_HOLD,
        RESTORE_HOLD,
        OWNER_HOLD,
        DOUBT_HOLD,
    ),  # so it can use its vacate time
}


class SignalHistory(Protocol):
    tokens: deque[int]  # of the last notices; they travel with the task
    told_directly_at: float


def cause_to_abort(notices: Iterable[SignalRequest]) -> Reason | None:
    """Return why these notices end a move or a checkpoint, if they do.

    A cancel that only makes room does not, since the move or the checkpoint makes that room and loses no work.
    """
    for notice in notices:
        if notice.action is SignalAction.SUSPEND:
            return Reason(ReasonCode.ABORTED, "The task was suspended meanwhile.")
        if notice.action is SignalAction.CANCEL and not notice.preemption_reason:
            return Reason(ReasonCode.ABORTED, "The task was cancelled meanwhile.")
        if notice.signal == signal.SIGKILL:
            return Reason(ReasonCode.ABORTED, "The task was sent SIGKILL meanwhile.")
    return None


def allowed_during_precopy(notices: Iterable[SignalRequest]) -> bool:
    """Return whether a task may have these notices while it is being copied ahead, with its move going on."""
    return all(
        notice.action in (SignalAction.SIGNAL, SignalAction.RESUME) and notice.signal != signal.SIGKILL
        for notice in notices
    )


def kills_all(notice: SignalRequest) -> bool:
    to_all = notice.action is SignalAction.CANCEL or (notice.action is SignalAction.SIGNAL and not notice.first_only)
    return to_all and notice.signal == signal.SIGKILL


def accept(memory: SignalHistory, notice: SignalRequest, wall_time: float) -> bool:
    """Notes it down. False for one that the task has had before, or that a later word has overtaken."""
    if notice.token in memory.tokens:
        return False
    memory.tokens.append(notice.token)
    if notice.action not in (SignalAction.SUSPEND, SignalAction.RESUME):
        return True
    if notice.stored_at is None:  # it came directly, with the balancer down, and overtakes what that still keeps
        memory.told_directly_at = wall_time
        return True
    return notice.stored_at >= memory.told_directly_at
