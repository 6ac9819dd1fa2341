"""A restore with --truncate cuts a file back only if the file still begins as it did at the checkpoint."""

import asyncio
import os
import time
from contextlib import closing

import pytest

from sojourn.model.reasons import ReasonCode
from sojourn.model.record import User
from sojourn_migrator.inspection.user_helper import UserHelper
from sojourn_migrator.messages.files import Access, OpenFile, Sharing
from sojourn_migrator.messages.migration import RequiredFile, SinceCheckpoint
from sojourn_migrator.messages.user_helper import CheckPrefix, StatFiles
from sojourn_migrator.preflight import changed_files

pytestmark = pytest.mark.root
SAVED = b"before the checkpoint\n"


async def restore_codes(path, before_truncation):
    """Checkpoint a file, append to it, and return the reason codes from a restore that truncates it."""

    class Helper(UserHelper):
        async def call(self, request):
            if isinstance(request, CheckPrefix) and request.truncate:
                before_truncation()
            return await super().call(request)

    path.write_bytes(SAVED)
    file = OpenFile(os.fsencode(path), Access.WRITE)
    with closing(Helper(User(0, 0, (), "root"), "h2")) as helper:
        await helper.start()
        (info,) = await helper.call(StatFiles((file,), frozenset([file.path])))
        since = SinceCheckpoint("h1", time.time(), truncate=True, truncate_now=True)
        path.write_bytes(SAVED + b"after it\n")
        _, reasons, _ = await changed_files.check(
            helper, "h2", None, (RequiredFile(file, info, Sharing.SHARED),), since
        )
        return [reason.code for reason in reasons]


def test_a_file_that_has_only_grown_is_truncated(tmp_path):
    assert asyncio.run(restore_codes(path := tmp_path / "log", lambda: None)) == []
    assert path.read_bytes() == SAVED


@pytest.mark.parametrize("content", [b"shorter", 2 * SAVED.upper()])
def test_a_file_that_changes_just_before_its_truncation_is_refused(tmp_path, content):
    path = tmp_path / "log"

    def rewrite():
        checked_ns = path.stat().st_ctime_ns
        while path.stat().st_ctime_ns == checked_ns:  # File times advance only with the kernel's tick.
            path.write_bytes(content)

    assert asyncio.run(restore_codes(path, rewrite)) == [ReasonCode.FILE_CHANGED]
    assert path.read_bytes() == content
