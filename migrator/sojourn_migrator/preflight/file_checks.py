"""Decides whether each file that a task uses will be the same one, or as good, on the destination."""

import asyncio
import errno
import os
import stat
from collections.abc import Awaitable, Callable, Iterator

from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.tasks import PRIVATE_FOLDERS, within
from sojourn.text import format_size
from sojourn_migrator.dump.file_copies import MAX_CARRIED_BYTES
from sojourn_migrator.inspection import kernel_features, open_files
from sojourn_migrator.inspection.open_files import OpenResources
from sojourn_migrator.inspection.user_helper import MAX_COMPARED_BYTES, UserHelper
from sojourn_migrator.linux import nfs, syscalls
from sojourn_migrator.messages import user_helper
from sojourn_migrator.messages.files import Access, FileInfo, OpenFile, Sharing
from sojourn_migrator.messages.keeper import HIDDEN_FOLDERS
from sojourn_migrator.messages.migration import CompareFiles, FileComparison, FindProbes, Reasons, RequiredFile
from sojourn_migrator.preflight import changed_files
from sojourn_migrator.preflight.shared_folders import SharedFolderProbe
from sojourn_migrator.refusal import bounded, shown

_MISSING = FileInfo(os.strerror(errno.ENOENT))
_NOT_IN_PODS = (*PRIVATE_FOLDERS, *map(os.fsencode, HIDDEN_FOLDERS))  # only an adopted process has the host's open
_VERBS = {Access.READ: "reads", Access.WRITE: "writes", Access.WORK: "works in"}


class SourceFiles:
    """The source's half of the comparison. It is made before the freeze, and more quickly again in it."""

    def __init__(
        self,
        move: str,
        helper: UserHelper,
        prober: SharedFolderProbe,
        ask: Callable[[CompareFiles], Awaitable[FileComparison]],
    ) -> None:
        self._move, self._deputy, self._prober, self._ask = move, helper, prober, ask
        self._digests: frozenset[bytes] = frozenset()
        self._looks: dict[OpenFile, FileInfo] = {}
        self.wanted: dict[bytes, FileInfo] = {}  # by the destination, at the last comparison

    async def compare(self, found: OpenResources, *, frozen: bool) -> Reasons:
        await self._prober.probe({_folder(use) for use in found.uses if _must_be_shared(use, found)}, found.watching)
        comparison = await self._round(found, frozen)
        if found.watching.heard:  # no file is read before the freeze, since the task would be told
            return comparison.reasons
        if comparison.undecided - self._digests:
            self._digests |= comparison.undecided
            comparison = await self._round(found, frozen)
        # A file that changes on the source meanwhile may be a shared one, of which a copy would silently go stale.
        unlike = tuple(OpenFile(path, Access.READ) for path in comparison.wanted | comparison.undecided)
        again = await self._deputy.call(user_helper.StatFiles(unlike)) if unlike else ()
        self.wanted = {
            use.path: look
            for use, look in zip(unlike, again, strict=True)
            if use.path in comparison.wanted and look.is_unchanged_since(self._looks[use])
        }
        reasons = list(comparison.reasons)
        for use in (use for use in unlike if frozen and use.path not in self.wanted):
            problem = f"{found.uses[use]} reads {shown(use.path)}, which something else is writing."
            reasons.append(Reason(ReasonCode.FILE_CHANGING, f"{problem} Try again."))
        if sum(look.size for look in self.wanted.values()) > MAX_CARRIED_BYTES:
            largest = OpenFile(max(self.wanted, key=lambda path: self.wanted[path].size), Access.READ)
            what = f"{found.uses[largest]} reads {shown(largest.path)}"
            problem = f"the largest of over {format_size(MAX_CARRIED_BYTES)} of files that the destination lacks"
            reasons.append(Reason(ReasonCode.FILES_TOO_LARGE, f"{what}, {problem}. Put them in a shared folder."))
        return tuple(reasons)

    async def _round(self, found: OpenResources, frozen: bool) -> FileComparison:
        uses = tuple(sorted(found.uses, key=lambda use: (use.path, use.access)))
        looks = await self._deputy.call(user_helper.StatFiles(uses, self._digests, flush=frozen))
        self._looks = dict(zip(uses, looks, strict=True))
        needs = tuple(
            RequiredFile(use, look, self._sharing(use, found), found.uses[use], use.path in found.locked)
            for use, look in zip(uses, looks, strict=True)
            if frozen or look.error is None  # a running task may have removed it since
        )
        return await self._ask(CompareFiles(self._move, needs, frozen, frozenset(found.kernel_features)))

    def _sharing(self, use: OpenFile, found: OpenResources) -> Sharing:
        return self._prober.found[_folder(use)] if _must_be_shared(use, found) else Sharing.UNTESTED


def _must_be_shared(use: OpenFile, found: OpenResources) -> bool:
    return use.access is not Access.READ or use.path in found.locked


def _folder(use: OpenFile) -> bytes:
    return use.path if use.access is Access.WORK else os.path.dirname(use.path)


class DestinationFiles:
    """The destination's half. It remembers which very files it approved, to hold the restored copy to them."""

    def __init__(self, helper: UserHelper, host: str, user: str) -> None:
        self._deputy, self._host, self._user = helper, host, user
        self._approved: set[tuple[int, int, Access]] = set()

    async def seek(self, ask: FindProbes) -> tuple[bool, ...]:
        return await self._deputy.call(user_helper.LookForProbes(ask.probes))

    async def compare(self, ask: CompareFiles) -> FileComparison:
        needs, notes, reasons = ask.files, list[Reason](), list[Reason]()
        await nfs.forget_names([need.file.path for need in needs])
        if ask.since:
            needs, reasons, notes = await changed_files.account(self._deputy, self._host, needs, ask.since)
        digests = frozenset(need.file.path for need in needs if need.info.digest)
        looks = await self._deputy.call(user_helper.StatFiles(tuple(need.file for need in needs), digests))
        undecided, wanted, approved = set(), set(), set()
        if missing := ask.kernel_features - kernel_features.features():
            problem = f"{self._host}'s kernel lacks {', '.join(sorted(missing))}, which the task relies on."
            reasons.append(Reason(ReasonCode.KERNEL, f"{problem} Choose a host with a kernel like the source's."))
        for need, found in zip(needs, looks, strict=True):
            look = _MISSING if within(need.file.path, _NOT_IN_PODS) else found
            if reason := self._obstacle(need, look, ask.frozen):
                reasons.append(reason)
            elif need.file.access is not Access.READ or need.locked or _same(need.info, look):
                approved |= _rights(need.file, look.device, look.inode)
            elif _worth_comparing(need.info, look):
                undecided.add(need.file.path)
            else:
                wanted.add(need.file.path)
        self._approved = set() if reasons or undecided else approved
        return FileComparison(bounded(reasons), frozenset(undecided), frozenset(wanted), tuple(notes))

    def _obstacle(self, need: RequiredFile, here: FileInfo, frozen: bool) -> Reason | None:
        there, path, host, access = need.info, shown(need.file.path), self._host, need.file.access
        what = f"{need.holder} {'locks' if need.locked else _VERBS[access]} {path}"
        unshared = Reason(
            ReasonCode.FOLDER_NOT_SHARED if access is Access.WORK else ReasonCode.FILE_NOT_SHARED,
            f"{what}, which is not shared with {host}. Use a shared folder, or the task's own /tmp.",
        )
        if there.error:
            return Reason(
                ReasonCode.FILE_CLOSED, f"{what}, which {self._user} can no longer open ({there.error}). Open it up."
            )
        if need.sharing is Sharing.UNSHARED or (need.sharing is Sharing.ALIKE and there.inode != here.inode):
            return unshared
        if within(need.file.path, (b"/dev/shm",) if access is Access.READ else _NOT_IN_PODS):
            return unshared
        if (
            need.locked
            and access is Access.READ
            and (here.error or (there.inode != here.inode and need.sharing is not Sharing.SHARED))
        ):
            return unshared
        can_travel, missing = access is Access.READ and stat.S_ISREG(there.mode), here == _MISSING
        if here.error and not (missing and can_travel):
            code, remedy = (ReasonCode.FILE_MISSING, "Make it") if missing else (ReasonCode.FILE_CLOSED, "Open it up")
            return Reason(code, f"{what}, which {self._user} cannot open on {host} ({here.error}). {remedy} there.")
        if stat.S_ISCHR(there.mode) or stat.S_ISBLK(there.mode) or stat.S_ISFIFO(there.mode):
            return Reason(
                ReasonCode.DEVICE, f"{what}, a device or named pipe of the host's. Keep pipes in the task's own /tmp."
            )
        if access is Access.WRITE and need.sharing is Sharing.UNTESTED:
            # No probe fits beside it. But it was written lately, so only the same file has the same change time.
            return unshared if frozen and not _same(there, here) else None
        if access is Access.READ and not can_travel and not _same(there, here):
            return Reason(
                ReasonCode.FILE_DIFFERS, f"{what}, which is another kind of file on {host}. Make the hosts alike."
            )
        return None

    async def verify(
        self, restored: open_files.OpenResources, kernel_uses: frozenset[OpenFile], criu_log: bytes
    ) -> Reasons:
        """CRIU opened the files by path, as root, and a path can change after a check. So see what it really got."""

        def strangers() -> Iterator[OpenFile]:
            yield from restored.kernel_uses - kernel_uses - {OpenFile(b"/proc", Access.READ)}
            for use, link in restored.links + restored.deleted:
                # Until the gate opens, each process still holds CRIU's log, and its /proc, which may read "/".
                if use.path not in (b"/", criu_log) and not _rights(use, *syscalls.identity(link)) <= self._approved:
                    yield use

        changed = [shown(use.path) for use in await asyncio.to_thread(list, strangers())]
        reasons = [
            Reason(ReasonCode.FILE_DIFFERS, f"{path} is not what was checked on {self._host}.") for path in changed
        ]
        return bounded(reasons + restored.unvouched)


def _rights(use: OpenFile, device: int, inode: int) -> set[tuple[int, int, Access]]:
    return {(device, inode, access) for access in (use.access, *([Access.READ] if use.also_reads else []))}


def _worth_comparing(there: FileInfo, here: FileInfo) -> bool:
    alike = (there.mode, there.size) == (here.mode, here.size)
    return alike and there.size <= MAX_COMPARED_BYTES and there.digest is None


def _same(there: FileInfo, here: FileInfo) -> bool:
    if not stat.S_ISREG(there.mode):
        return stat.S_IFMT(there.mode) == stat.S_IFMT(here.mode)
    if (there.mode, there.size) != (here.mode, here.size):
        return False
    # Nobody can set a change time, so with the inode it marks one file on a share, or in one disk image.
    return (there.inode, there.changed_ns) == (here.inode, here.changed_ns) or (
        there.digest is not None and there.digest == here.digest
    )
