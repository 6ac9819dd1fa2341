"""Lists what a task has open, from /proc. It blocks, and touches nothing."""

import os
import re
import socket
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.record import User
from sojourn.model.tasks import TaskSpec, within
from sojourn.system.procfs import read
from sojourn_migrator.inspection import kernel_features, sockets
from sojourn_migrator.inspection.isolation import Isolation
from sojourn_migrator.linux import file_watches, syscalls
from sojourn_migrator.linux.message_queues import is_queue
from sojourn_migrator.messages.files import Access, OpenFile
from sojourn_migrator.messages.keeper import FileLock
from sojourn_migrator.messages.migration import ExpectedProcessState
from sojourn_migrator.refusal import TRANSIENT, shown

_EVERYWHERE = (b"/proc", b"/sys", b"/dev/null", b"/dev/zero", b"/dev/full", b"/dev/random", b"/dev/urandom")
_TERMINAL = re.compile(rb"/dev/(pts/\w+|ptmx|tty\w*|console)( \(deleted\))?")
_KNOWN_TO_CRIU = re.compile(rb"anon_inode:\[?(eventfd|eventpoll|signalfd|timerfd|inotify|pidfd)")
_MAPPED_FILE = re.compile(rb"^0*(\w+)-0*(\w+) \S{3}([ps]) \S+ (\S+ \d+) +(/|anon_inode:)", re.MULTILINE)
_LOCK = re.compile(r"^lock:\s+\d+: (\w+) +\w+ +(\w+) +\S+ \S+ (\d+) (\w+)", re.MULTILINE)
_OF_A_PROCESS = re.compile(rb"/proc/\d")
_KEPT_BY_SHARE = re.compile(rb"/\.(nfs|fuse_hidden)[0-9a-f]{16,}\Z")
_MADE_BY_KERNEL = (b"/memfd:", b"/SYSV", b"/dev/zero ", b"/[aio] ", b"/anon_hugepage ")  # and shown as deleted
_NAMESPACES = ("mnt", "net", "pid", "user", "uts", "ipc", "time", "cgroup")


@dataclass
class OpenResources:
    host_pids: dict[int, int] = field(default_factory=dict)  # by the PID that the task sees
    parents: dict[int, int] = field(default_factory=dict)  # as it sees them; its root has none
    uses: dict[OpenFile, str] = field(default_factory=dict)  # each with the words for a process that has it
    kernel_uses: set[OpenFile] = field(default_factory=set)  # in /proc, /sys and /dev, which every host has
    kernel_features: set[str] = field(default_factory=lambda: set(kernel_features.of_every_task()))
    private_bytes: int = 0  # as an image has them: pages that processes share since a fork count for each
    obstacles: list[Reason] = field(default_factory=list)
    notes: list[Reason] = field(default_factory=list)  # that do not keep it from moving
    links: list[tuple[OpenFile, str]] = field(default_factory=list)  # each use, and a link in /proc to the very file
    deleted: list[tuple[OpenFile, str]] = field(default_factory=list)  # likewise, of the host's files that have no name
    unvouched: list[Reason] = field(default_factory=list)  # the obstacles that are files which no deputy looks at
    locks: list[FileLock] = field(default_factory=list)  # on files outside the pod
    locked: set[bytes] = field(default_factory=set)  # their paths
    mapped: dict[str, OpenFile] = field(
        default_factory=dict
    )  # by inode: those that may hold a lock without a descriptor
    name_caches: dict[bytes, str] = field(default_factory=dict)  # nscd's, each with a link to it
    open_sockets: dict[str, sockets.OpenSocket] = field(default_factory=dict)  # by inode
    watching: file_watches.Watching = field(default_factory=file_watches.Watching)  # only while it runs
    supplements: dict[str, str] = field(default_factory=dict)  # by name, why the running task needs each

    def expected_state(self) -> ExpectedProcessState:
        return ExpectedProcessState(frozenset(self.kernel_uses), self.parents)


def take(host_pids: list[int], spec: TaskSpec, isolation: Isolation, *, frozen: bool = True) -> OpenResources:
    survey, processes = OpenResources(), []
    for host_pid in host_pids:
        with suppress(ProcessLookupError):  # a running task changes as we look
            processes.append(_Process(survey, host_pid, isolation))
    processes = [process for process in processes if process.pid >= isolation.lowest_pid]
    members = {process.host_pid: process.pid for process in processes}
    # A plain process's tree shows its zombies, but the cgroup of its copy will not.
    living = (process for process in processes if not process.is_zombie)
    survey.parents = {process.pid: members[process.parent] for process in living if process.parent in members}
    roots = [process for process in processes if process.parent not in members]
    shepherd = isolation.shepherd(roots[0].host_pid) if roots else None
    for other in roots[1:] if frozen and shepherd else ():  # CRIU would leave it out, and say nothing
        other.refuse(
            ReasonCode.OUTSIDER, "does not descend from the task's first. The task can move once it has ended."
        )
    with suppress(FileNotFoundError, ProcessLookupError):
        usual = _confinement(f"/proc/{shepherd or 'self'}")
        for process in processes:
            with suppress(FileNotFoundError, ProcessLookupError):
                process.look(spec, usual, frozen)
    if not frozen:
        survey.watching = file_watches.of_task(survey.host_pids.values())
    survey.obstacles += _locks_of_mappings(survey)
    if survey.host_pids and isolation.has_own_network:
        survey.obstacles += sockets.obstacles(shepherd or processes[0].host_pid, survey.open_sockets, spec)
    survey.obstacles = list(dict.fromkeys(survey.obstacles))
    return survey


def pids_of(host_pids: list[int], isolation: Isolation) -> dict[int, int]:
    """As `Survey.host_pids` has them."""
    found = {}
    for host_pid in host_pids:
        with suppress(ProcessLookupError):
            found[_Process(OpenResources(), host_pid, isolation).pid] = host_pid
    return found


def _locks_of_mappings(survey: OpenResources) -> Iterator[Reason]:
    """A flock outlives its descriptor in a mapping, where CRIU does not see it. The list of locks is slow to read."""
    locks = re.findall(
        r"^\d+: FLOCK +\w+ +\w+ +(\d+) \w+:\w+:(\d+) ", read("/proc/locks") if survey.mapped else "", re.M
    )
    for use in (survey.mapped.get(inode) for pid, inode in locks if int(pid) in survey.host_pids.values()):
        if use and use.path not in survey.locked:
            problem = (
                f"{survey.uses[use]} holds a lock on {shown(use.path)} through a mapping, which a move would drop."
            )
            yield Reason(ReasonCode.SHARED_LOCK, f"{problem} Move it once it lets go.")


def _confinement(folder: str) -> dict[str, str]:
    """Each by the words for a process that differs in it."""
    found = {"runs in a chroot": os.readlink(f"{folder}/root")}
    for kind in _NAMESPACES:
        found[f"has a {kind} namespace of its own"] = os.readlink(f"{folder}/ns/{kind}")
    return found | {"runs under an AppArmor or SELinux profile": read(f"{folder}/attr/current")}


def _is_deleted(path: bytes, link: str) -> bool:
    """A name can really end so, and on an overlay a replaced file keeps its link count."""
    with suppress(PermissionError):
        return path.endswith(syscalls.DELETED) and not (os.stat(link).st_nlink and os.path.lexists(path))
    return True


def _use_of(path: bytes, link: str, access: Access) -> OpenFile:
    reads = access is Access.WRITE and bool(os.lstat(link).st_mode & 0o400)
    return OpenFile(path, Access.READ if path == b"/" else access, reads)


def _permits(status: os.stat_result, user: User, use: OpenFile) -> bool:
    """For the kernel's own files, which have no ACLs. Who owns one differs from host to host."""
    shift = 6 if status.st_uid == user.uid else 3 if status.st_gid in (user.gid, *user.groups) else 0
    needed = {Access.READ: 4, Access.WRITE: 6 if use.also_reads else 2, Access.WORK: 1}[use.access]
    return user.uid == 0 or status.st_mode >> shift & needed == needed


class _Process:
    def __init__(self, survey: OpenResources, host_pid: int, isolation: Isolation) -> None:
        self._survey, self.host_pid, self._isolation, self.folder = survey, host_pid, isolation, f"/proc/{host_pid}"
        self._status = dict(re.findall(r"^(\w+):\t(.*)", read(f"{self.folder}/status"), re.MULTILINE))
        if "NSpid" not in self._status:
            raise ProcessLookupError
        self.pid = isolation.inner_pid(self._status["NSpid"])
        self._holder = f"Its process {self.pid} ({self._status['Name']})"
        self.parent = int(self._status["PPid"])
        self.is_zombie = self._status["State"].startswith("Z")

    def look(self, spec: TaskSpec, usual: dict[str, str], frozen: bool) -> None:
        self._survey.host_pids[self.pid], self._user = self.host_pid, spec.user
        sizes = (self._status.get(name, "0").split()[0] for name in ("RssAnon", "VmSwap"))
        self._survey.private_bytes += 1024 * sum(map(int, sizes))
        self._rights(spec, frozen)
        if self.is_zombie and self._status["Threads"] != "1":
            self.refuse(
                ReasonCode.MAIN_THREAD_GONE, "has ended its first thread and not the rest, which CRIU cannot save."
            )
        for words in [words for words, value in _confinement(self.folder).items() if value != usual[words]][:1]:
            self.refuse(
                ReasonCode.CONFINED, f"{words}, which cannot follow it. The task can move once that process has ended."
            )
        self._path(f"{self.folder}/cwd", Access.WORK)
        for fd in os.listdir(f"{self.folder}/fd"):
            with suppress(FileNotFoundError):
                self._descriptor(fd)
        with open(f"{self.folder}/maps", "rb") as maps:
            found = _MAPPED_FILE.findall(maps.read())
        # Each shared one counts: of two on the same file, only one may be writable.
        distinct = {(file, kind, start if kind == b"s" else b""): (start, end) for start, end, kind, file, _ in found}
        for (file, sharing, _), (start, end) in distinct.items():
            link = f"{self.folder}/map_files/{start.decode()}-{end.decode()}"
            with suppress(FileNotFoundError):
                writable = sharing == b"s" and os.lstat(link).st_mode & 0o200
                if self._path(link, Access.WRITE if writable else Access.READ) and (writable or not frozen):
                    self._survey.mapped[file.split()[1].decode()] = self._survey.links[-1][0]

    def _rights(self, spec: TaskSpec, frozen: bool) -> None:
        user, status, remedy = spec.user, self._status, "The task can move once that program has ended."
        groups = {*map(int, f"{status['Gid']} {status['Groups']}".split())}
        if user.uid and ({*status["Uid"].split()} != {str(user.uid)} or not groups <= {user.gid, *user.groups}):
            self.refuse(ReasonCode.FOREIGN_IDS, f"runs with ids other than {user.name}'s. {remedy}")
        elif user.uid and int(status["CapPrm"], 16):
            self.refuse(ReasonCode.FOREIGN_IDS, f"has capabilities. {remedy}")
        if status["TracerPid"] != "0" and not frozen:  # when it is frozen, CRIU is the tracer
            self.refuse(ReasonCode.TRACED, "has a debugger attached. The task can move once that has let go.")
        if status.get("Seccomp", "0") != "0":
            self._survey.kernel_features.add("seccomp")

    def _descriptor(self, fd: str) -> None:
        link = f"{self.folder}/fd/{fd}"
        target = os.readlink(os.fsencode(link))
        if target.startswith(b"socket:"):
            self._socket(target[8:-1].decode(), int(fd))
        elif known := _KNOWN_TO_CRIU.match(target):
            self._survey.kernel_features.add(known[1].decode())
        elif is_queue(link, target):  # its supplement carries or refuses it
            pass
        elif self._path(link, Access.WRITE if os.lstat(link).st_mode & 0o200 else Access.READ):
            for kind, mode, start, end in _LOCK.findall(read(f"{self.folder}/fdinfo/{fd}")):
                self._survey.locked.add(target)
                length = int(end) - int(start) + 1 if end.isdigit() else 0
                self._survey.locks.append(
                    FileLock(self.pid, int(fd), kind, mode == "WRITE", int(start), length, shown(target), self._holder)
                )

    def _socket(self, inode: str, fd: int) -> None:
        if inode not in self._survey.open_sockets:
            with suppress(OSError):  # it has been closed
                self._survey.open_sockets[inode] = held = sockets.describe(self.host_pid, fd, self._holder)
                if held.family == socket.AF_INET6:
                    self._survey.kernel_features.add("IPv6")
                elif held.family == socket.AF_UNIX and sockets.has_descriptors_waiting(self.host_pid, fd):
                    self._refuse_file(
                        TRANSIENT, "has been sent a descriptor that it has not taken yet. Try again soon."
                    )

    def _path(self, link: str, access: Access) -> bool:
        """Says whether the path is one of the host's."""
        path = os.readlink(os.fsencode(link))
        stays = "A task that needs it stays where it is."
        if path.startswith(b"anon_inode:"):
            self.refuse(
                ReasonCode.KERNEL_OBJECT,
                f"holds an object of type {shown(path[11:].strip(b'[]'))}, which cannot be saved. {stays}",
            )
        elif _TERMINAL.fullmatch(path):
            if not self._isolation.has_own_terminals:
                self.refuse(
                    ReasonCode.TERMINAL, f"has the terminal {shown(path)} open. Start it with nohup, or `sojourn run`."
                )
            elif not path.startswith((b"/dev/pts/", b"/dev/ptmx")) and path != b"/dev/tty":
                self._refuse_file(ReasonCode.DEVICE, f"has {shown(path)} open. {stays}")
        elif not path.startswith(b"/") or within(path, self._isolation.own_folders):
            pass
        elif path in self._isolation.replaced_files:
            self._refuse_file(TRANSIENT, f"is reading {shown(path)}. Try again soon.")
        elif _is_deleted(path, link) and not _OF_A_PROCESS.match(path):  # CRIU carries it
            self._deleted(path, link, access)
        elif access is Access.READ and os.path.dirname(path) in self._isolation.name_cache_folders:
            self._survey.name_caches[path] = link
        elif _KEPT_BY_SHARE.search(path):
            problem = f"has a deleted file open, which the share keeps as {shown(path)} only for this host."
            self._refuse_file(ReasonCode.FILE_UNLINKED, f"{problem} Keep such files in the task's own /tmp.")
        elif path.startswith(b"/dev/") and not within(path, (*_EVERYWHERE, b"/dev/shm")) and access is not Access.WORK:
            self._refuse_file(ReasonCode.DEVICE, f"has {shown(path)} open. {stays}")
        else:
            return self._use(path, link, access)
        return False

    def _deleted(self, path: bytes, link: str, access: Access) -> None:
        if not path.startswith(_MADE_BY_KERNEL):
            self._survey.deleted.append((_use_of(path, link, access), link))
            with suppress(PermissionError):  # a user's FUSE mount, which has no devices
                if stat.S_IFMT(os.stat(link).st_mode) in (stat.S_IFCHR, stat.S_IFBLK):  # its number is another's there
                    self._refuse_file(
                        ReasonCode.DEVICE, f"has {shown(path)} open. The task can move once that is closed."
                    )
        if path.startswith(b"/secretmem "):
            self.refuse(
                ReasonCode.KERNEL_OBJECT, "has secret memory, which cannot be saved. A task that needs it stays."
            )
        elif path.startswith(b"/memfd:"):
            self._survey.kernel_features.add("memfd")
        elif path.startswith(b"/SYSV"):
            self._survey.kernel_features.add("SysV IPC")
            if not self._isolation.has_own_ipc:
                self.refuse(ReasonCode.SHARED_MEMORY, "uses SysV memory of this host's. Start it with `sojourn run`.")

    def _use(self, path: bytes, link: str, access: Access) -> bool:
        use = _use_of(path, link, access)
        if within(path, _EVERYWHERE):
            self._survey.kernel_uses.add(use)
            if not _OF_A_PROCESS.match(path) and not _permits(os.stat(link), self._user, use):
                problem = f"has {shown(path)} open, which {self._user.name} may not open on {socket.gethostname()}."
                self._refuse_file(ReasonCode.FILE_CLOSED, f"{problem} The task can move once that is closed.")
            return False
        self._survey.uses.setdefault(use, self._holder)
        self._survey.links.append((use, link))
        return True

    def _refuse_file(self, code: ReasonCode, predicate: str) -> None:
        self.refuse(code, predicate)
        self._survey.unvouched.append(self._survey.obstacles[-1])

    def refuse(self, code: ReasonCode, predicate: str) -> None:
        self._survey.obstacles.append(Reason(code, f"{self._holder} {predicate}"))
