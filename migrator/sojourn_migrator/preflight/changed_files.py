"""Finds out how a task's files have changed since its checkpoint. The restoring host does this as the task's user.

If the job's changes are logged, they have been undone by now, so any change that is left is somebody else's.
"""

import stat
from collections.abc import Container

from msgspec.structs import replace

from sojourn.model.reasons import Reason, ReasonCode
from sojourn.system.procfs import read
from sojourn_migrator.inspection.open_files import OpenResources
from sojourn_migrator.inspection.user_helper import UserHelper
from sojourn_migrator.linux.folder_positions import END_POSITION
from sojourn_migrator.messages import user_helper
from sojourn_migrator.messages.file_view import FileView
from sojourn_migrator.messages.files import SAMPLE_BYTES, Access, FileInfo, Sharing
from sojourn_migrator.messages.migration import RequiredFile, SinceCheckpoint
from sojourn_migrator.refusal import display_path

_MAX_SHOWN = 5
_REMEDY_KEEP = "`sojourn restore --changed-files keep` goes on all the same."


async def with_listings(
    helper: UserHelper, view: FileView, files: tuple[RequiredFile, ...], resources: OpenResources
) -> tuple[RequiredFile, ...]:
    """Add to a frozen task's files what is left of each listing that it has half read.

    Only some file systems give a file that an undo puts back its old place in the listing.
    """
    folders = {item.file for item in files if stat.S_ISDIR(item.info.mode) and view.serves(item.file.path)}
    links = ((file, link) for file, link in resources.proc_links if file in folders and "/fd/" in link)
    read_to = {(file.path, int(read(link.replace("/fd/", "/fdinfo/")).split()[1])) for file, link in links}
    places = tuple(place for place in read_to if 0 < place[1] < END_POSITION)
    hashes = await helper.call(user_helper.HashListings(places)) if places else ()
    listings = [(path, (position, digest)) for (path, position), digest in zip(places, hashes, strict=True)]
    return tuple(
        replace(item, listings=tuple(listing for path, listing in listings if path == item.file.path))
        if item.file in folders
        else item
        for item in files
    )


async def check(
    helper: UserHelper,
    host: str,
    view: FileView | None,
    files: tuple[RequiredFile, ...],
    since: SinceCheckpoint,
    *,
    is_logged: bool = False,
) -> tuple[tuple[RequiredFile, ...], list[Reason], list[Reason]]:
    """Check the files that the task writes, and truncate those that have grown if `since` says so.

    Return the required files as a live source would describe them now, the reasons against the restore, and notes for
    the user.
    """

    def is_elsewhere(item: RequiredFile) -> bool:
        """Return whether the file was that of another host, which this host does not see."""
        is_homes = view is None or (item.sharing is Sharing.SHARED and view.sees_homes(item.file.path))
        return host != since.host and not is_homes

    regular = [item for item in files if stat.S_ISREG(item.info.mode) and not is_elsewhere(item)]
    written = {item.file.path: item for item in regular if item.file.access is Access.WRITE}
    sizes: dict[bytes, int | None] = {path: item.info.size for path, item in written.items() if not item.info.digest}
    examined = {item.file.path: item for item in regular if is_logged} | written
    digests = frozenset(written.keys() - sizes.keys())
    request = user_helper.StatFiles(tuple(item.file for item in examined.values()), digests, sampled_sizes=sizes)
    infos, reasons = dict(zip(examined, await helper.call(request), strict=True)), []
    for path, item in written.items():
        if not infos[path].error and (reason := await _obstacle(helper, host, item, infos[path], since)):
            reasons.append(reason)
    for item in (item for item in files if item.listings and not since.accepts_changes):
        places = tuple((item.file.path, position) for position, _ in item.listings)
        if await helper.call(user_helper.HashListings(places)) != tuple(digest for _, digest in item.listings):
            problem = f"{item.process_label} has half read the folder {display_path(item.file.path)}, whose listing"
            reasons.append(Reason(ReasonCode.FILE_CHANGED, f"{problem} now goes on differently. {_REMEDY_KEEP}"))
    infos = dict(zip(examined, await helper.call(request), strict=True))

    def updated(item: RequiredFile) -> RequiredFile:
        # A folder in which the task cannot write holds none of its work, and so need not be shared.
        if is_elsewhere(item) and (item.file.access is Access.WRITE or item.info.writable or item.locked):
            return replace(item, sharing=Sharing.UNSHARED)
        if item.file.access is Access.CWD:  # A checkpoint of version 0.1.0 has only the inode number to go by.
            must_be_shared = view is None and item.info.writable and host != since.host
            return replace(item, sharing=Sharing.BY_INODE if must_be_shared else Sharing.UNTESTED)
        info = infos.get(item.file.path)
        # An undo cannot put back the change time of a file that the task reads, and has also written.
        is_current = info and not info.error and (item.file.path in written or _has_same_stamp(item.info, info))
        return replace(item, info=info if info and is_current else item.info, sharing=Sharing.SHARED)

    folders = tuple(item.file.path for item in files if item.file.access is Access.CWD and item.info.writable)
    notes = []
    if not is_logged and (newer := await _newer(helper, user_helper.FindNewerFiles(folders, since.taken_at), written)):
        note = f"These files have changed since the checkpoint, and the task will see the changes: {newer}."
        notes.append(Reason(ReasonCode.FILES_NEWER, note))
    while_running = user_helper.FindNewerFiles(folders, since.taken_at, since.ran_until)
    if (
        notes
        and since.ran_until
        and not since.accepts_changes
        and (own := await _newer(helper, while_running, written))
    ):
        problem = f"The job may have changed {own} since the checkpoint, so put them back."
        cause = "Only a job with --restart or --checkpoint-every has an undo log."
        reasons.append(Reason(ReasonCode.FILES_NEWER, f"{problem} {cause} {_REMEDY_KEEP}"))
    return tuple(map(updated, files)), reasons, notes


async def _newer(helper: UserHelper, request: user_helper.FindNewerFiles, but: Container[bytes]) -> str:
    newer = sorted(path for path in await helper.call(request) if path not in but)
    return ", ".join(map(display_path, newer[:_MAX_SHOWN])) + (" and more" if len(newer) > _MAX_SHOWN else "")


async def _obstacle(
    helper: UserHelper, host: str, item: RequiredFile, now: FileInfo, since: SinceCheckpoint
) -> Reason | None:
    """Return why the task cannot go on writing a file. Truncate the file if that is due."""
    path, then = item.file.path, item.info
    if _unchanged(then, now):
        return None
    what = f"{item.process_label} writes {display_path(path)}, which"
    changed = f"{what} on {host} is not as it was at the checkpoint. Put it back as it was. {_REMEDY_KEEP}"
    refusal = None if since.accepts_changes else Reason(ReasonCode.FILE_CHANGED, changed)
    if then.sample:  # The job's own changes have been undone. Others may append to the file, as they may in a move.
        is_same = now.size > then.size or now.size <= 2 * SAMPLE_BYTES or now.modified_ns == then.modified_ns
        return None if is_same and now.sample == then.sample else refusal
    if now.inode != then.inode or not await helper.call(user_helper.CheckPrefix(path, then)):
        return refusal
    if since.not_run_since:
        return None
    if not since.truncate:
        problem = f"{what} has grown from {then.size} to {now.size} bytes since the checkpoint."
        advice = "`sojourn restore --truncate` cuts it back, and the job writes the rest again."
        return Reason(ReasonCode.FILE_GROWN, f"{problem} {advice}")
    if since.truncate_now and not await helper.call(user_helper.CheckPrefix(path, then, truncate=True)):
        return refusal  # The file has changed since the check above.
    return None


def _has_same_stamp(then: FileInfo, now: FileInfo) -> bool:
    return (then.inode, then.size, then.modified_ns) == (now.inode, now.size, now.modified_ns)


def _unchanged(then: FileInfo, now: FileInfo) -> bool:
    # Some shared file systems number their inodes anew for each mount.
    same_file = then.inode == now.inode or then.modified_ns == now.modified_ns
    same_content = then.digest == now.digest if then.digest else then.changed_ns == now.changed_ns
    return same_file and same_content and then.size == now.size
