"""Finds out how a task's files have changed since its checkpoint. The restoring host does this as the task's user."""

import stat

from msgspec.structs import replace

from sojourn.model.reasons import Reason, ReasonCode
from sojourn_migrator.inspection.user_helper import UserHelper
from sojourn_migrator.messages import user_helper
from sojourn_migrator.messages.file_view import FileView
from sojourn_migrator.messages.files import Access, FileInfo, Sharing
from sojourn_migrator.messages.migration import RequiredFile, SinceCheckpoint
from sojourn_migrator.refusal import display_path

_MAX_SHOWN = 5


async def check(
    helper: UserHelper, host: str, view: FileView | None, files: tuple[RequiredFile, ...], since: SinceCheckpoint
) -> tuple[tuple[RequiredFile, ...], list[Reason], list[Reason]]:
    """Check the files that the task writes, and truncate those that have grown if `since` says so.

    Return the required files as a live source would describe them now, the reasons against the restore, and notes for
    the user.
    """

    def is_elsewhere(item: RequiredFile) -> bool:
        """Return whether the file was that of another host, which this host does not see."""
        is_homes = view is None or (item.sharing is Sharing.SHARED and view.sees_homes(item.file.path))
        return host != since.host and not is_homes

    written = {f.file.path: f for f in files if f.file.access is Access.WRITE and stat.S_ISREG(f.info.mode)}
    written = {path: item for path, item in written.items() if not is_elsewhere(item)}
    request = user_helper.StatFiles(tuple(item.file for item in written.values()), frozenset(written))
    infos, reasons = dict(zip(written, await helper.call(request), strict=True)), []
    for path, item in written.items():
        if infos[path].error or _unchanged(item.info, infos[path]):
            continue
        what = f"{item.process_label} writes {display_path(path)}, which"
        changed = f"{what} on {host} is not as it was at the checkpoint. Put it back as it was, or run the job anew."
        if infos[path].inode != item.info.inode or not await helper.call(user_helper.CheckPrefix(path, item.info)):
            reasons.append(Reason(ReasonCode.FILE_CHANGED, changed))
        elif since.not_run_since:  # Others have appended to the file, as they also may during a move.
            continue
        elif not since.truncate:
            problem = f"{what} has grown from {item.info.size} to {infos[path].size} bytes since the checkpoint."
            advice = "--truncate cuts it back, and the job writes the rest again."
            reasons.append(Reason(ReasonCode.FILE_GROWN, f"{problem} {advice}"))
        elif since.truncate_now and not await helper.call(user_helper.CheckPrefix(path, item.info, truncate=True)):
            reasons.append(Reason(ReasonCode.FILE_CHANGED, changed))  # The file has changed since the check above.
    infos = dict(zip(written, await helper.call(request), strict=True))

    def updated(item: RequiredFile) -> RequiredFile:
        # A folder in which the task cannot write holds none of its work, and so need not be shared.
        if is_elsewhere(item) and (item.file.access is Access.WRITE or item.info.writable or item.locked):
            return replace(item, sharing=Sharing.UNSHARED)
        if item.file.access is Access.CWD:  # A checkpoint of version 0.1.0 has only the inode number to go by.
            must_be_shared = view is None and item.info.writable and host != since.host
            return replace(item, sharing=Sharing.BY_INODE if must_be_shared else Sharing.UNTESTED)
        info = infos.get(item.file.path)
        return replace(item, info=item.info if info is None or info.error else info, sharing=Sharing.SHARED)

    folders = tuple(item.file.path for item in files if item.file.access is Access.CWD and item.info.writable)
    modified = await helper.call(user_helper.FindNewerFiles(folders, since.taken_at))
    newer = [path for path in modified if path not in written]
    names = ", ".join(map(display_path, sorted(newer)[:_MAX_SHOWN])) + (" and more" if len(newer) > _MAX_SHOWN else "")
    note = f"These files have changed since the checkpoint, and the task will see the changes: {names}."
    return tuple(map(updated, files)), reasons, [Reason(ReasonCode.FILES_NEWER, note)] if newer else []


def _unchanged(then: FileInfo, now: FileInfo) -> bool:
    # Some shared file systems number their inodes anew for each mount.
    same_file = then.inode == now.inode or then.modified_ns == now.modified_ns
    same_content = then.digest == now.digest if then.digest else then.changed_ns == now.changed_ns
    return same_file and same_content and then.size == now.size
