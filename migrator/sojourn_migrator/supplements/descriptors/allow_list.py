"""Refuses every descriptor that CRIU is not known to restore as it was.

inspection/open_files.py checks sockets, devices, the paths of files, and the kinds of anonymous inodes. This module
checks the rest: the flags and fields of each descriptor's fdinfo, and CRIU's limits for each kind of descriptor.
"""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress

from sojourn.model.reasons import Reason, ReasonCode
from sojourn.system.procfs import read
from sojourn_migrator.linux import file_watches, process_info, syscalls
from sojourn_migrator.linux.message_queues import MQUEUE_MAGIC
from sojourn_migrator.refusal import REMEDY_CLOSE, Refusal, display_path
from sojourn_migrator.supplements.base import Descriptor, StoppedTask, Supplement, TaskProcesses

MAX_PIPES = 1024  # CRIU's NR_PIPES_WITH_DATA, which applies to pipes and to FIFOs separately
_CONFIRMATIONS = 8
_COMMON_FIELDS = frozenset({"pos", "flags", "mnt_id", "ino", "lock"})
_FIELDS = {
    b"anon_inode:[eventfd]": {"eventfd-count", "eventfd-id", "eventfd-semaphore"},
    b"anon_inode:[eventpoll]": {"tfd"},
    b"anon_inode:[signalfd]": {"sigmask"},
    b"anon_inode:[timerfd]": {"clockid", "ticks", "settime flags", "it_value", "it_interval"},
    b"anon_inode:[pidfd]": {"Pid", "NSpid"},
    b"anon_inode:inotify": {"inotify wd"},
    b"/dev/ptmx": {"tty-index"},
    b"/dev/pts/ptmx": {"tty-index"},
}
# libc defines O_LARGEFILE as 0, and the kernel's bit depends on the architecture.
_LARGE_FILE = 0o100000 | 0o400000
_FLAGS = (
    os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC | os.O_ASYNC | os.O_DIRECT | os.O_DIRECTORY | os.O_NOFOLLOW
    | os.O_NOATIME | os.O_CLOEXEC | os.O_PATH | os.O_TMPFILE | _LARGE_FILE
)  # fmt: skip
_ORDINARY_FLAGS = _FLAGS & ~(os.O_PATH | os.O_TMPFILE)
_ONLY_COMMON_FIELDS = re.compile(r"pos:\t\d+\nflags:\t(\d+)\nmnt_id:\t(\d+)\n(?:ino:\t\d+\n)?")
_FIELD = re.compile(r"^([^:\n]+):[ \t]*(.*)", re.MULTILINE)
_NAMESPACE = re.compile(rb"(mnt|net|pid|uts|ipc|time|cgroup|user):\[\d+\]")
_OVERLAYFS_MAGIC = 0x794C7630


class DescriptorChecks(Supplement[None]):
    """Checks every descriptor against an allow-list, and saves no state."""

    name = "descriptor-checks"

    def inspect(self, task: TaskProcesses) -> None:
        _Check(task, running=True).run()

    async def save(self, task: StoppedTask) -> None:
        _Check(task, running=False).run()


class _Check:
    """Makes one pass over the task's descriptors, and collects the reasons against a move."""

    def __init__(self, task: TaskProcesses, *, running: bool) -> None:
        self._task, self._running = task, running
        self._pipes, self._fifos = set[bytes](), set[bytes]()
        self._mounts: set[str] = set()

    def run(self) -> None:
        reasons = []
        for file in self._task.descriptors:
            if file.target.startswith((b"socket:", b"anon_inode:")) and file.target not in _FIELDS:
                continue
            with suppress(FileNotFoundError, ProcessLookupError):  # The descriptor has been closed.
                for code, predicate in () if self._is_ordinary(file) else self._confirmed_obstacles(file):
                    reasons.append(self._task.reason(code, file.pid, predicate))
        for kind, inodes in (("pipes", self._pipes), ("FIFOs", self._fifos)):
            if len(inodes) > MAX_PIPES:
                problem = f"It has {len(inodes):,} {kind} open to read, and CRIU can save {MAX_PIPES:,}."
                reasons.append(Reason(ReasonCode.TOO_MANY_PIPES, f"{problem} The task can move once it has fewer."))
        if reasons:
            raise Refusal(reasons)

    def _is_ordinary(self, file: Descriptor) -> bool:
        """Return whether this is a regular file with no special state, which needs none of the slower checks."""
        match = _ONLY_COMMON_FIELDS.fullmatch(self._task.first_fdinfos.get(file, ""))
        if not match or int(match[1], 8) & ~_ORDINARY_FLAGS or (self._running and match[2] not in self._mounts):
            return False
        has_name = file.target.startswith(b"/") and not file.target.endswith(syscalls.DELETED)
        return has_name and syscalls.file_type(file.link) == stat.S_IFREG

    def _confirmed_obstacles(self, file: Descriptor) -> list[tuple[ReasonCode, str]]:
        """Return a descriptor's obstacles if repeated readings agree.

        A running task may reuse a descriptor's number and then switch back, so that one reading mixes up two files.
        """
        obstacles = list(self._obstacles(file))
        for _ in range(_CONFIRMATIONS if obstacles and self._running else 0):
            if list(self._obstacles(file)) != obstacles:
                return []
        return obstacles

    def _obstacles(self, file: Descriptor) -> Iterator[tuple[ReasonCode, str]]:
        fields = dict(_FIELD.findall(info := file.fdinfo()))
        if "flags" not in fields or (self._running and os.readlink(os.fsencode(file.link)) != file.target):
            return
        flags, path = int(fields["flags"], 8), display_path(file.target)
        # During the freeze, CRIU's images are checked for this instead.
        if self._running and self._has_lost_its_name(file):
            problem = f"has {path} open, which is deleted under that name and lives on under another."
            yield ReasonCode.FILE_UNLINKED, f"{problem} {REMEDY_CLOSE}"
        if file_watches.is_leased(info):
            yield ReasonCode.LEASE, f"holds a lease on {path}, which a move would break. Move it after its release."
        unknown = fields.keys() - _COMMON_FIELDS - _FIELDS.get(file.target, set())
        if what := self._describe_unsupported(file, flags, fields):
            problem = f"has {what} open as descriptor {file.fd}, which cannot be saved."
            yield ReasonCode.KERNEL_OBJECT, f"{problem} {REMEDY_CLOSE}"
        elif unknown or flags & ~_FLAGS:
            state = ", ".join(sorted(unknown)) or f"the flag {flags & ~_FLAGS:#o}"
            problem = f"has {path} open with state that Sojourn does not know how to save ({state})."
            yield ReasonCode.KERNEL_OBJECT, f"{problem} {REMEDY_CLOSE}"

    def _has_lost_its_name(self, file: Descriptor) -> bool:
        """Return whether a file was deleted under the name it was opened by, has another name, and cannot be saved.

        CRIU would give such a file a new link beside its old name, which it may do only in the task's own folders.
        """
        if not file.target.endswith(syscalls.DELETED) or file.target.startswith((b"/proc/", b"/dev/pts/", b"/memfd:")):
            return False
        root = b"/proc/%d/root" % file.pid
        with suppress(PermissionError):
            # On an overlay, a replaced file keeps its link count.
            if os.stat(file.link).st_nlink and syscalls.file_system(file.link) not in (_OVERLAYFS_MAGIC, MQUEUE_MAGIC):
                is_own = self._task.isolation.is_own(self._task.spec, file.target)
                # Looking up a served name while the task creates it would make the new file count as deleted too.
                can_link = is_own and not os.path.lexists(root + file.target.removesuffix(syscalls.DELETED))
                return not can_link and not os.path.lexists(root + file.target)
        return False

    def _describe_unsupported(self, file: Descriptor, flags: int, fields: dict[str, str]) -> str | None:
        """Return a description of the descriptor if it cannot be saved, and otherwise None."""
        if file.target.startswith(b"/"):
            return self._describe_file(file, flags, fields["mnt_id"])
        if flags & os.O_PATH:
            return f"an O_PATH reference to {display_path(file.target)}"
        if file.target.startswith(b"pipe:"):
            return _describe_pipe(file, flags, self._pipes)
        if file.target == b"anon_inode:[pidfd]":
            return self._describe_pidfd(flags, int(fields.get("Pid", -1)))
        if namespace := _NAMESPACE.fullmatch(file.target):
            own = self._task.isolation.owns_namespace(file.pid, namespace[1], file.target)
            return None if own else f"a {namespace[1].decode()} namespace of this host's"
        return None if file.target in _FIELDS else display_path(file.target)

    def _describe_file(self, file: Descriptor, flags: int, mount: str) -> str | None:
        kind = syscalls.file_type(file.link)
        if flags & os.O_PATH:
            has_a_path = kind in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
            return None if has_a_path else f"an O_PATH reference to the special file {display_path(file.target)}"
        # The kernel does not show whether such a file may get a name, but a write-only one has no other use.
        if flags & (os.O_TMPFILE | os.O_ACCMODE) == os.O_TMPFILE | os.O_WRONLY:
            return "a file that waits for its name (O_TMPFILE)"
        if kind == stat.S_IFIFO:
            return _describe_pipe(file, flags, self._fifos)
        if kind == stat.S_IFDIR and file_watches.has_dnotify(file.pid, file.fd):
            return f"the folder {display_path(file.target)} with a dnotify watch (F_NOTIFY)"
        # During the freeze, CRIU itself fails harmlessly on such a file, so the mounts are not read then.
        if self._running and kind != stat.S_IFCHR and not file.target.startswith(b"/memfd:"):
            self._mounts = self._mounts or set(re.findall(r"^\d+", read(f"/proc/{file.pid}/mountinfo"), re.MULTILINE))
            if self._mounts and mount not in self._mounts and syscalls.file_system(file.link) != MQUEUE_MAGIC:
                return f"{display_path(file.target)}, on a file system that is not mounted,"
        return None

    def _describe_pidfd(self, flags: int, pid: int) -> str | None:
        if flags & os.O_EXCL:  # PIDFD_THREAD
            return "a pidfd of a thread"
        if pid == -1 or pid in self._task.pids:  # A PID of -1 means that the process has been reaped.
            return None
        # The process may be a child of the task that is a zombie, or that is newer than the list of PIDs.
        parent = process_info.stat_fields(pid)[1:2]
        is_inside = pid and (not parent or int(parent[0]) in self._task.pids)
        return None if is_inside else "a pidfd of a process outside the task"


def _describe_pipe(file: Descriptor, flags: int, readable: set[bytes]) -> str | None:
    if not flags & os.O_WRONLY:
        readable.add(file.target)
    return "a pipe in packet mode (O_DIRECT)" if flags & os.O_DIRECT else None
