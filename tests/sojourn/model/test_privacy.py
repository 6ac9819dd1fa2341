"""What one user sees of the reasons of another user's task."""

from msgspec.structs import replace

from sojourn.model.privacy import as_seen_by
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.record import User
from tests.sojourn.feeds.pools import TASK


def test_another_user_sees_each_reasons_code_and_count_but_not_its_message():
    reasons = Reason(ReasonCode.FILE_MISSING, "It reads /home/ada/secret."), Reason(ReasonCode.MORE, "And 7 more.", 7)
    task = replace(TASK, reasons=reasons)
    assert as_seen_by(User(TASK.uid, TASK.uid, (), TASK.user), task) == task
    assert as_seen_by(User(1001, 1001, (), "bob"), task).reasons == (
        Reason(ReasonCode.FILE_MISSING, "(file-missing)"),
        Reason(ReasonCode.MORE, "(more)", 7),
    )
