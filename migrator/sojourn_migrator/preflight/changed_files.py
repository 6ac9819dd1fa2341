"""What has become of a task's files since its checkpoint. The host that is to restore it finds out, as its user."""

import stat

from msgspec.structs import replace

from sojourn.model.reasons import Reason, ReasonCode
from sojourn_migrator.inspection.user_helper import UserHelper
from sojourn_migrator.messages import user_helper
from sojourn_migrator.messages.files import Access, FileInfo, Sharing
from sojourn_migrator.messages.migration import RequiredFile, SinceCheckpoint
from sojourn_migrator.refusal import shown

_NAMED = 5


async def account(
    helper: UserHelper, host: str, needs: tuple[RequiredFile, ...], since: SinceCheckpoint
) -> tuple[tuple[RequiredFile, ...], list[Reason], list[Reason]]:
    """Returns the needs as a live source would give them now, the reasons against the restore, and notes on it."""
    written = {n.file.path: n for n in needs if n.file.access is Access.WRITE and stat.S_ISREG(n.info.mode)}
    ask = user_helper.StatFiles(tuple(need.file for need in written.values()), frozenset(written))
    looks, reasons = dict(zip(written, await helper.call(ask), strict=True)), []
    for path, need in written.items():
        if looks[path].error or _unchanged(need.info, looks[path]):
            continue
        what = f"{need.holder} writes {shown(path)}, which"
        if looks[path].inode != need.info.inode or not await helper.call(user_helper.CheckPrefix(path, need.info)):
            problem = f"{what} on {host} is not as it was at the checkpoint."
            reasons.append(Reason(ReasonCode.FILE_CHANGED, f"{problem} Put it back as it was, or run the job anew."))
        elif since.stood_still:  # so others have added to it, as they may during a move
            continue
        elif not since.truncate:
            problem = f"{what} has grown from {need.info.size} to {looks[path].size} bytes since the checkpoint."
            reasons.append(
                Reason(ReasonCode.FILE_GROWN, f"{problem} --truncate cuts it back, and the job writes the rest again.")
            )
        elif since.now:
            await helper.call(user_helper.CheckPrefix(path, need.info, cut=True))
    looks = dict(zip(written, await helper.call(ask), strict=True))

    def as_now(need: RequiredFile) -> RequiredFile:
        if need.file.access is Access.WORK:  # where the task cannot write, nothing of its work can be missed
            return replace(
                need, sharing=Sharing.ALIKE if need.info.writable and host != since.host else Sharing.UNTESTED
            )
        look = looks.get(need.file.path)
        return replace(need, info=need.info if look is None or look.error else look, sharing=Sharing.SHARED)

    folders = tuple(need.file.path for need in needs if need.file.access is Access.WORK and need.info.writable)
    newer = [
        path for path in await helper.call(user_helper.FindNewerFiles(folders, since.taken_at)) if path not in written
    ]
    names = ", ".join(map(shown, sorted(newer)[:_NAMED])) + (" and more" if len(newer) > _NAMED else "")
    note = Reason(
        ReasonCode.FILES_NEWER,
        f"These files have changed since the checkpoint, and the task will see the changes: {names}.",
    )
    return tuple(map(as_now, needs)), reasons, [note] if newer else []


def _unchanged(then: FileInfo, now: FileInfo) -> bool:
    one_file = then.inode == now.inode or then.modified_ns == now.modified_ns  # some shares number inodes by mount
    alike = then.digest == now.digest if then.digest else then.changed_ns == now.changed_ns
    return one_file and alike and then.size == now.size
