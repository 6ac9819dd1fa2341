"""Refuses every descriptor that is not known to come back from CRIU as it was.

The survey judges sockets, devices, the paths of files, and anonymous inodes by their kind. This judges the rest: the
flags and the fields of each descriptor's fdinfo, and the limits that CRIU has for each kind.
"""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress

from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.tasks import within
from sojourn.system.procfs import read
from sojourn_migrator.linux import file_watches, process_info, syscalls
from sojourn_migrator.linux.message_queues import MQUEUE_MAGIC
from sojourn_migrator.refusal import REMEDY_CLOSE, Refusal, display_path
from sojourn_migrator.supplements.base import Descriptor, Processes, Stopped, Supplement

MOST_PIPES = 1024  # CRIU's NR_PIPES_WITH_DATA, which holds for pipes and for FIFOs apart
_CONFIRMATIONS = 8
_OF_EVERY_KIND = frozenset({"pos", "flags", "mnt_id", "ino", "lock"})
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
_LARGE_FILE = 0o100000 | 0o400000  # libc gives O_LARGEFILE as 0, and its bit depends on the architecture
_FLAGS = (
    os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC | os.O_ASYNC | os.O_DIRECT | os.O_DIRECTORY | os.O_NOFOLLOW
    | os.O_NOATIME | os.O_CLOEXEC | os.O_PATH | os.O_TMPFILE | _LARGE_FILE
)  # fmt: skip
_FIELD = re.compile(r"^([^:\n]+):[ \t]*(.*)", re.MULTILINE)
_NAMESPACE = re.compile(rb"(mnt|net|pid|uts|ipc|time|cgroup|user):\[\d+\]")
_OVERLAY = 0x794C7630


class Allowed(Supplement[None]):
    """This supplement only checks, and saves no state."""

    name = "descriptor-checks"

    def look(self, task: Processes) -> None:
        _Check(task, running=True).run()

    async def save(self, task: Stopped) -> None:
        _Check(task, running=False).run()


class _Check:
    def __init__(self, task: Processes, *, running: bool) -> None:
        self._task, self._running = task, running
        self._pipes, self._fifos = set[bytes](), set[bytes]()
        self._mounts: set[str] = set()

    def run(self) -> None:
        reasons = []
        for one in self._task.descriptors:
            if one.target.startswith((b"socket:", b"anon_inode:")) and one.target not in _FIELDS:
                continue
            with suppress(FileNotFoundError, ProcessLookupError):  # it has been closed
                for code, predicate in self._confirmed_obstacles(one):
                    reasons.append(self._task.reason(code, one.pid, predicate))
        for kind, found in (("pipes", self._pipes), ("FIFOs", self._fifos)):
            if len(found) > MOST_PIPES:
                problem = f"It has {len(found):,} {kind} open to read, and CRIU can save {MOST_PIPES:,}."
                reasons.append(Reason(ReasonCode.TOO_MANY_PIPES, f"{problem} The task can move once it has fewer."))
        if reasons:
            raise Refusal(reasons)

    def _confirmed_obstacles(self, one: Descriptor) -> list[tuple[ReasonCode, str]]:
        """A running task may give a number to another file and back, so that one reading mixes up the two files."""
        found = list(self._obstacles(one))
        for _ in range(_CONFIRMATIONS if found and self._running else 0):
            if list(self._obstacles(one)) != found:
                return []
        return found

    def _obstacles(self, one: Descriptor) -> Iterator[tuple[ReasonCode, str]]:
        fields = dict(_FIELD.findall(info := one.info()))
        if "flags" not in fields or (self._running and os.readlink(os.fsencode(one.link)) != one.target):
            return
        flags, path = int(fields["flags"], 8), display_path(one.target)
        if self._running and self._has_lost_its_name(one):  # in the freeze, the images are checked for it
            problem = f"has {path} open, which is deleted under that name and lives on under another."
            yield ReasonCode.FILE_UNLINKED, f"{problem} {REMEDY_CLOSE}"
        if file_watches.is_leased(info):
            yield ReasonCode.LEASE, f"holds a lease on {path}, which a move would break. Move it once it lets go."
        unknown = fields.keys() - _OF_EVERY_KIND - _FIELDS.get(one.target, set())
        if what := self._kind(one, flags, fields):
            problem = f"has {what} open as descriptor {one.fd}, which cannot be saved."
            yield ReasonCode.KERNEL_OBJECT, f"{problem} {REMEDY_CLOSE}"
        elif unknown or flags & ~_FLAGS:
            state = ", ".join(sorted(unknown)) or f"the flag {flags & ~_FLAGS:#o}"
            problem = f"has {path} open with state that Sojourn does not know how to save ({state})."
            yield ReasonCode.KERNEL_OBJECT, f"{problem} {REMEDY_CLOSE}"

    def _has_lost_its_name(self, one: Descriptor) -> bool:
        """CRIU would give such a file a link beside its old name. It may do that only in the task's own folders."""
        if not one.target.endswith(syscalls.DELETED) or one.target.startswith((b"/proc/", b"/dev/pts/", b"/memfd:")):
            return False
        root = b"/proc/%d/root" % one.pid
        with suppress(PermissionError):
            # On an overlay, a replaced file keeps its link count.
            if os.stat(one.link).st_nlink and syscalls.file_system(one.link) not in (_OVERLAY, MQUEUE_MAGIC):
                is_own = within(one.target, self._task.isolation.temporary_folders)
                is_reused = os.path.lexists(root + one.target.removesuffix(syscalls.DELETED))
                return (is_reused or not is_own) and not os.path.lexists(root + one.target)
        return False

    def _kind(self, one: Descriptor, flags: int, fields: dict[str, str]) -> str | None:
        """The words for a descriptor that cannot be saved."""
        if one.target.startswith(b"/"):
            return self._file(one, flags, fields["mnt_id"])
        if flags & os.O_PATH:
            return f"an O_PATH reference to {display_path(one.target)}"
        if one.target.startswith(b"pipe:"):
            return _pipe(one, flags, self._pipes)
        if one.target == b"anon_inode:[pidfd]":
            return self._pidfd(flags, int(fields.get("Pid", -1)))
        if namespace := _NAMESPACE.fullmatch(one.target):
            own = self._task.isolation.owns_namespace(one.pid, namespace[1], one.target)
            return None if own else f"a {namespace[1].decode()} namespace of this host's"
        return None if one.target in _FIELDS else display_path(one.target)

    def _file(self, one: Descriptor, flags: int, mount: str) -> str | None:
        kind = syscalls.file_type(one.link)
        if flags & os.O_PATH:
            has_a_path = kind in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
            return None if has_a_path else f"an O_PATH reference to the special file {display_path(one.target)}"
        # The kernel does not show whether such a file may get a name. One that is only written has no other use.
        if flags & (os.O_TMPFILE | os.O_ACCMODE) == os.O_TMPFILE | os.O_WRONLY:
            return "a file that waits for its name (O_TMPFILE)"
        if kind == stat.S_IFIFO:
            return _pipe(one, flags, self._fifos)
        if kind == stat.S_IFDIR and file_watches.has_dnotify(one.pid, one.fd):
            return f"the folder {display_path(one.target)} with a dnotify watch (F_NOTIFY)"
        # In the freeze, CRIU itself fails on such a file and does no harm, so the mounts are not read then.
        if self._running and kind != stat.S_IFCHR and not one.target.startswith(b"/memfd:"):
            self._mounts = self._mounts or set(re.findall(r"^\d+", read(f"/proc/{one.pid}/mountinfo"), re.MULTILINE))
            if self._mounts and mount not in self._mounts and syscalls.file_system(one.link) != MQUEUE_MAGIC:
                return f"{display_path(one.target)}, on a file system that is not mounted,"
        return None

    def _pidfd(self, flags: int, pid: int) -> str | None:
        if flags & os.O_EXCL:  # PIDFD_THREAD
            return "a pidfd of a thread"
        if pid == -1 or pid in self._task.pids:  # -1 is a process that has been reaped
            return None
        # Its child may be a zombie, or newer than the list.
        parent = process_info.stat_fields(pid)[1:2]
        is_inside = pid and (not parent or int(parent[0]) in self._task.pids)
        return None if is_inside else "a pidfd of a process outside the task"


def _pipe(one: Descriptor, flags: int, readable: set[bytes]) -> str | None:
    if not flags & os.O_WRONLY:
        readable.add(one.target)
    return "a pipe in packet mode (O_DIRECT)" if flags & os.O_DIRECT else None
