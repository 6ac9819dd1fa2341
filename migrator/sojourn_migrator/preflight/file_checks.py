"""Decides whether each file that a task uses will be the same file on the destination, or an equivalent one."""

import asyncio
import errno
import os
import stat
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.tasks import TaskSpec, within
from sojourn.text import format_size
from sojourn_migrator.dump.file_copies import MAX_FILE_COPY_BYTES
from sojourn_migrator.inspection import kernel_features
from sojourn_migrator.inspection.open_files import OpenResources
from sojourn_migrator.inspection.user_helper import MAX_COMPARED_BYTES, UserHelper
from sojourn_migrator.linux import share_caches, syscalls
from sojourn_migrator.messages import user_helper
from sojourn_migrator.messages.file_view import FileView
from sojourn_migrator.messages.files import Access, FileInfo, OpenFile, Sharing
from sojourn_migrator.messages.keeper import HIDDEN_FOLDERS, HostWrite
from sojourn_migrator.messages.migration import CompareFiles, FileComparison, FindProbes, Reasons, RequiredFile
from sojourn_migrator.preflight import changed_files
from sojourn_migrator.preflight.shared_folders import SharedFolderProbe
from sojourn_migrator.refusal import bounded, display_path

_MISSING = FileInfo(os.strerror(errno.ENOENT), errno=errno.ENOENT)
_FLUSHED_AT_ONCE = 256  # Each request must be done within the helper's time limit.
_HIDDEN_FOLDERS = tuple(map(os.fsencode, HIDDEN_FOLDERS))
_VERBS = {Access.READ: "reads", Access.WRITE: "writes", Access.CWD: "works in"}


class SourceFiles:
    """Runs the source's half of the file comparison, once before the freeze and again, more quickly, during it."""

    def __init__(
        self,
        move: str,
        helper: UserHelper,
        probe: SharedFolderProbe,
        send: Callable[[CompareFiles], Awaitable[FileComparison]],
    ) -> None:
        self._move, self._helper, self._probe, self._send = move, helper, probe, send
        self._digests: frozenset[bytes] = frozenset()
        self._infos: dict[OpenFile, FileInfo] = {}
        self._is_served_by_path: dict[bytes, bool] = {}
        self._early: asyncio.Task[Reasons] | None = None
        self.views: tuple[FileView, ...] = ()  # those of the source and the destination, if the task has a home
        self.to_copy: dict[bytes, FileInfo] = {}  # the files that the destination lacked at the last comparison

    async def compare(self, resources: OpenResources, *, frozen: bool) -> Reasons:
        """Compare the task's files with the destination's, set `to_copy`, and return the reasons against the move."""
        folders = {
            _folder(file) for file in resources.files if _must_be_shared(file, resources) and not self._is_served(file)
        }
        await self._probe.probe(folders, resources.watches)
        comparison = await self._compare_once(resources, frozen)
        # The task would be notified if its files were read, so none is read before the freeze.
        if resources.watches.read_watched:
            return comparison.reasons
        if comparison.undecided - self._digests:
            self._digests |= comparison.undecided
            comparison = await self._compare_once(resources, frozen)
        # Examine the differing files again. One that has changed on the source meanwhile may be a shared file, and a
        # copy of it would silently go stale.
        differing = tuple(OpenFile(path, Access.READ) for path in comparison.to_copy | comparison.undecided)
        latest = await self._helper.call(user_helper.StatFiles(differing)) if differing else ()
        self.to_copy = {
            file.path: info
            for file, info in zip(differing, latest, strict=True)
            if file.path in comparison.to_copy and info.is_unchanged_since(self._infos[file])
        }
        reasons = list(comparison.reasons)
        for file in (file for file in differing if frozen and file.path not in self.to_copy):
            problem = f"{resources.files[file]} reads {display_path(file.path)}, which something else is writing."
            reasons.append(Reason(ReasonCode.FILE_CHANGING, f"{problem} Try again."))
        if sum(info.size for info in self.to_copy.values()) > MAX_FILE_COPY_BYTES:
            largest = OpenFile(max(self.to_copy, key=lambda path: self.to_copy[path].size), Access.READ)
            what = f"{resources.files[largest]} reads {display_path(largest.path)}"
            problem = f"the largest of over {format_size(MAX_FILE_COPY_BYTES)} of files that the destination lacks"
            reasons.append(Reason(ReasonCode.FILES_TOO_LARGE, f"{what}, {problem}. Put them on its home."))
        return tuple(reasons)

    def compare_early(self, guess: OpenResources) -> None:
        """Begin the freeze's comparison while CRIU dumps the stopped task, in case it still has the same files."""

        async def compare(earlier: asyncio.Task[Reasons] | None) -> Reasons:
            if earlier:  # It was for a dump that has been rolled back.
                await asyncio.wait([earlier])
            return await self.compare(guess, frozen=True)

        if not _is_watching(guess):
            self._guess, self._early = guess, asyncio.create_task(compare(self._early))
            # Its result may never be asked for, and asyncio would then log its exception.
            self._early.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def compare_frozen(self, resources: OpenResources) -> Reasons:
        """Compare the files of the dumped task, unless `compare_early` has done that for these very files."""
        if self._early:
            if self._inputs(self._guess) == self._inputs(resources):
                return await self._early
            await asyncio.wait([self._early])
        return await self.compare(resources, frozen=True)

    def close(self) -> None:
        if self._early:
            self._early.cancel()

    def _inputs(self, resources: OpenResources) -> tuple[object, ...]:
        """Return all that a comparison depends on."""
        of_host = resources.kernel_features, resources.host_writes, resources.home_watches
        return resources.files, resources.locked_paths, self._unbuffered(resources), of_host

    async def flush_ahead(self, resources: OpenResources) -> None:
        """Flush the files that the running task writes, so that the freeze flushes only those written since."""
        if _is_watching(resources):
            return
        unbuffered = self._unbuffered(resources)
        written = ((file.path, link) for file, link in resources.proc_links if file.access is Access.WRITE)
        links = list({path: link for path, link in written if path not in unbuffered}.items())
        for first in range(0, len(links), _FLUSHED_AT_ONCE):
            # On NFS, a file that the helper has open cannot be removed at once, and nor can its folder.
            paths = await asyncio.to_thread(_still_open, links[first : first + _FLUSHED_AT_ONCE])
            await self._helper.call(user_helper.FlushFiles(paths))

    def _unbuffered(self, resources: OpenResources) -> frozenset[bytes]:
        """Return the served files that are not mapped. A write to such a file reaches the home at once."""
        return self._served(resources) - {file.path for file, link in resources.proc_links if "/map_files/" in link}

    def _served(self, resources: OpenResources) -> frozenset[bytes]:
        return frozenset(file.path for file in resources.files if self._is_served(file))

    async def _compare_once(self, resources: OpenResources, frozen: bool) -> FileComparison:
        """Examine the task's files on this host, and have the destination compare them with its own."""
        files = tuple(sorted(resources.files, key=lambda file: (file.path, file.access)))
        served, unbuffered = self._served(resources), self._unbuffered(resources)
        infos = await self._helper.call(user_helper.StatFiles(files, self._digests, frozen, served, unbuffered))
        self._infos = dict(zip(files, infos, strict=True))
        required = tuple(
            RequiredFile(f, info, self._sharing(f, resources), resources.files[f], f.path in resources.locked_paths)
            for f, info in zip(files, infos, strict=True)
            if frozen or info.error is None  # A running task may have removed the file meanwhile.
        )
        kernel = frozenset(resources.kernel_features)
        writes, watches = resources.host_writes, resources.home_watches
        return await self._send(CompareFiles(self._move, required, frozen, kernel, None, writes, watches))

    def _is_served(self, file: OpenFile) -> bool:
        """Return whether one of the two hosts gets the file from the home's server. Both then see the home's file."""
        if (served := self._is_served_by_path.get(file.path)) is None:
            served = self._is_served_by_path[file.path] = any(view.serves(file.path) for view in self.views)
        return served

    def _sharing(self, file: OpenFile, resources: OpenResources) -> Sharing:
        if self._is_served(file):
            return Sharing.BY_INODE
        return self._probe.results[_folder(file)] if _must_be_shared(file, resources) else Sharing.UNTESTED


def _still_open(links: list[tuple[bytes, str]]) -> tuple[bytes, ...]:
    """Return the paths to which their links in /proc still lead."""
    paths = []
    for path, link in links:
        with suppress(OSError):
            paths += [path] if os.readlink(os.fsencode(link)) == path else []
    return tuple(paths)


def _is_watching(resources: OpenResources) -> bool:
    """Return whether the running task could notice that its files are opened."""
    return bool(resources.watches.inodes or resources.watches.read_watched)


def _must_be_shared(file: OpenFile, resources: OpenResources) -> bool:
    return file.access is not Access.READ or file.path in resources.locked_paths


def _folder(file: OpenFile) -> bytes:
    """Return the folder whose sharing matters: a working folder itself, or else the folder that a file is in."""
    return file.path if file.access is Access.CWD else os.path.dirname(file.path)


class DestinationFiles:
    """Runs the destination's half of the file comparison.

    It remembers the device and inode of each file that it approved, to check the restored copy against them.
    """

    def __init__(self, helper: UserHelper, host: str, spec: TaskSpec, view: FileView | None) -> None:
        self._helper, self._host, self._spec, self._user = helper, host, spec, spec.user.name
        self._view = view
        self._approved: set[tuple[int, int, Access]] = set()
        # The inode of each served file, or None for one that the home has compared with a checkpoint.
        self._served_inodes: dict[bytes, int | None] = {}

    async def find_probes(self, request: FindProbes) -> tuple[bool, ...]:
        return await self._helper.call(user_helper.LookForProbes(request.probes))

    async def compare(self, request: CompareFiles) -> FileComparison:
        """Compare the files that this host has directly. Of a served file, only the source's description is checked."""
        served = [item for item in request.files if self._serves(item.file)]
        self._served_inodes = {item.file.path: None if request.since else item.info.inode for item in served}
        required, notes = tuple(item for item in request.files if not self._serves(item.file)), list[Reason]()
        found = (self._obstacle(replace(item, sharing=Sharing.SHARED), item.info, request.frozen) for item in served)
        reasons = [*filter(None, found), *self._host_write_obstacles(request.host_writes)]
        reasons += self._watch_obstacles(request.home_watches)
        await share_caches.drop_cached_names()
        if request.since and not reasons:
            required, reasons, notes = await changed_files.check(
                self._helper, self._host, self._view, required, request.since, is_logged=self._spec.undo is not None
            )
        digests = frozenset(item.file.path for item in required if item.info.digest)
        files = tuple(item.file for item in required)
        same = frozenset(item.file.path for item in required if item.sharing is Sharing.BY_INODE and not request.since)
        infos = await self._helper.call(user_helper.StatFiles(files, digests, home_paths=same))
        undecided, to_copy, approved = set(), set(), set()
        is_home = self._view is not None and not self._view.servers
        if missing := request.kernel_features - kernel_features.available():
            problem = f"{self._host}'s kernel lacks {', '.join(sorted(missing))}, which the task relies on."
            reasons.append(Reason(ReasonCode.KERNEL, f"{problem} Choose a host with a kernel like the source's."))
        for item, actual in zip(required, infos, strict=True):
            info = _MISSING if self._is_covered(item.file.path) else actual
            if is_home and item.file.path in same and info.inode != item.info.inode and not request.frozen:
                continue  # The running task has renamed or removed the file meanwhile. The check in the freeze decides.
            if reason := self._obstacle(item, info, request.frozen):
                reasons.append(reason)
            elif item.file.access is not Access.READ or item.locked or item.file.path in same or _same(item.info, info):
                approved |= _grants(item.file, info.device, info.inode)
            elif _needs_digest(item.info, info):
                undecided.add(item.file.path)
            else:
                to_copy.add(item.file.path)
        self._approved = set() if reasons or undecided else approved
        return FileComparison(bounded(reasons), frozenset(undecided), frozenset(to_copy), tuple(notes))

    def _serves(self, file: OpenFile) -> bool:
        return self._view is not None and self._view.serves(file.path)

    def _host_write_obstacles(self, writes: tuple[HostWrite, ...]) -> Iterator[Reason]:
        for write in writes:
            is_shared = self._view and write.host == self._view.home.host and self._view.sees_homes(write.path)
            if write.host != self._host and not is_shared:
                problem = f"It has written {display_path(write.path)}, in a system folder of {write.host}'s own"
                yield Reason(ReasonCode.WROTE_ON_HOST, f"{problem}, so it stays there.")

    def _watch_obstacles(self, paths: tuple[bytes, ...]) -> Iterator[Reason]:
        for path in (path for path in paths if self._view and self._view.serves(path)):
            problem = f"It watches {display_path(path)} with inotify, which on {self._host} would miss others' changes."
            yield Reason(ReasonCode.WATCH, f"{problem} It stays on its home until it has removed the watch.")

    def _obstacle(self, item: RequiredFile, here: FileInfo, frozen: bool) -> Reason | None:
        """Return the reason why one file prevents the move, or None. `here` describes the file on this host."""
        there, host, access = item.info, self._host, item.file.access
        if stat.S_ISREG(there.mode) and not (there.error or here.error or self._is_covered(item.file.path)):
            is_proven = item.sharing is Sharing.SHARED or (
                item.sharing is Sharing.BY_INODE and there.inode == here.inode
            )
            if is_proven or (access is Access.READ and item.sharing is Sharing.UNTESTED and not item.locked):
                return None  # This is the usual case, which a task may have thousands of.
        path = display_path(item.file.path)
        what = f"{item.process_label} {'locks' if item.locked else _VERBS[access]} {path}"
        code = ReasonCode.FOLDER_NOT_SHARED if access is Access.CWD else ReasonCode.FILE_NOT_SHARED
        remedy = "Use a folder of the task's home, or its own /tmp."
        unshared = Reason(code, f"{what}, which is not shared with {host}. {remedy}")
        if there.error:
            problem = f"{what}, which {self._user} can no longer open ({there.error})."
            return Reason(ReasonCode.FILE_CLOSED, f"{problem} Allow access.")
        if item.sharing is Sharing.UNSHARED or (item.sharing is Sharing.BY_INODE and there.inode != here.inode):
            return unshared
        if self._is_covered(item.file.path) and (access is not Access.READ or within(item.file.path, (b"/dev/shm",))):
            return unshared
        is_another_file = here.error or (there.inode != here.inode and item.sharing is not Sharing.SHARED)
        if item.locked and access is Access.READ and is_another_file:
            return unshared
        can_copy, missing = access is Access.READ and stat.S_ISREG(there.mode), here.errno == errno.ENOENT
        if here.error and not (missing and can_copy):
            code, fix = (ReasonCode.FILE_MISSING, "Create it") if missing else (ReasonCode.FILE_CLOSED, "Allow access")
            return Reason(code, f"{what}, which {self._user} cannot open on {host} ({here.error}). {fix} there.")
        if stat.S_ISCHR(there.mode) or stat.S_ISBLK(there.mode) or stat.S_ISFIFO(there.mode):
            problem = f"{what}, a device or named pipe of the host's."
            return Reason(ReasonCode.DEVICE, f"{problem} Keep pipes in the task's own /tmp.")
        if access is Access.WRITE and item.sharing is Sharing.UNTESTED:
            # No probe could be created in the file's folder. But the file was written recently, so only the very same
            # file has the same change time.
            return unshared if frozen and not _same(there, here) else None
        if access is Access.READ and not can_copy and not _same(there, here):
            problem = f"{what}, which is another kind of file on {host}."
            return Reason(ReasonCode.FILE_DIFFERS, f"{problem} Make the hosts alike.")
        return None

    def _is_covered(self, path: bytes) -> bool:
        """Return whether a pod covers the host's file at this path. Only a plain process can have such a file open."""
        return self._spec.is_own(path) or within(path, _HIDDEN_FOLDERS)

    async def verify(self, restored: OpenResources, kernel_files: frozenset[OpenFile], criu_log: bytes) -> Reasons:
        """Return a reason for each file that the restored copy has open and that was not approved.

        CRIU opened the files by path, with root's capabilities, and a path can be swapped after it has been checked.
        """

        def unapproved() -> Iterator[OpenFile]:
            yield from restored.kernel_files - kernel_files - {OpenFile(b"/proc", Access.READ)}
            for file, link in restored.proc_links + restored.deleted:
                # During CRIU's post-restore pause, each process still has CRIU's log open, and also CRIU's /proc, whose
                # path may read as "/".
                is_crius = file.path in (b"/", criu_log)
                if self._serves(file):  # The home has opened it with the user's rights.
                    if self._served_inodes.get(file.path, 0) not in (None, syscalls.cached_inode(link)):
                        yield file
                elif not is_crius and _grants(file, *syscalls.device_and_inode(link)) - self._approved:
                    yield file

        changed, problem = await asyncio.to_thread(list, unapproved()), f"is not what was checked on {self._host}."
        reasons = [Reason(ReasonCode.FILE_DIFFERS, f"{display_path(file.path)} {problem}") for file in changed]
        return bounded(reasons + restored.unchecked_file_obstacles)


def _grants(file: OpenFile, device: int, inode: int) -> set[tuple[int, int, Access]]:
    """Return each kind of access that an open file gives to an inode, in the form in which approvals are kept."""
    return {(device, inode, access) for access in (file.access, *([Access.READ] if file.also_reads else []))}


def _needs_digest(there: FileInfo, here: FileInfo) -> bool:
    """Return whether digests could still show that two files have the same content."""
    alike = (there.mode, there.size) == (here.mode, here.size)
    return alike and there.size <= MAX_COMPARED_BYTES and there.digest is None


def _same(there: FileInfo, here: FileInfo) -> bool:
    """Return whether two regular files are one file or have equal content. Other files need only the same type."""
    if not stat.S_ISREG(there.mode):
        return stat.S_IFMT(there.mode) == stat.S_IFMT(here.mode)
    if (there.mode, there.size) != (here.mode, here.size):
        return False
    # Nobody can set a change time, so together with the inode number it identifies one file on a shared file system, or
    # in copies of one disk image.
    is_one_file = (there.inode, there.changed_ns) == (here.inode, here.changed_ns)
    return is_one_file or (there.digest is not None and there.digest == here.digest)
