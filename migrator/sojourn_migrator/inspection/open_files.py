"""Lists what a task has open, and what keeps it from moving, from /proc. The functions block, and change nothing."""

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
from sojourn_migrator.linux import descriptor_table, file_watches, process_info, selinux, syscalls
from sojourn_migrator.linux.message_queues import is_queue
from sojourn_migrator.messages.files import Access, OpenFile
from sojourn_migrator.messages.keeper import FileLock, HostWrite
from sojourn_migrator.messages.migration import ExpectedProcessState
from sojourn_migrator.refusal import REMEDY_CLOSE, REMEDY_END, TRANSIENT, display_path

# The kernel provides these files on every host.
_STANDARD = (b"/proc", b"/sys", b"/dev/null", b"/dev/zero", b"/dev/full", b"/dev/random", b"/dev/urandom")
_TERMINAL = re.compile(rb"/dev/(pts/\w+|ptmx|tty\w*|console)( \(deleted\))?")
_KNOWN_TO_CRIU = re.compile(rb"anon_inode:\[?(eventfd|eventpoll|signalfd|timerfd|inotify|pidfd)")
_MAPPED_FILE = re.compile(rb"^0*(\w+)-0*(\w+) \S{3}([ps]) \S+ (\S+ \d+) +(/|anon_inode:)", re.MULTILINE)
_LOCK = re.compile(r"^lock:\s+\d+: (\w+) +\w+ +(\w+) +\S+ \S+ (\d+) (\w+)", re.MULTILINE)
_FLOCK = re.compile(r"^\d+: FLOCK +\w+ +\w+ +(\d+) \w+:\w+:(\d+) ", re.MULTILINE)
_OF_A_PROCESS = re.compile(rb"/proc/\d")
_SILLY_RENAMED = re.compile(rb"/\.(nfs|fuse_hidden)[0-9a-f]{16,}\Z")  # a share's name for a deleted open file
# /proc shows these as deleted files.
_MADE_BY_KERNEL = (b"/memfd:", b"/SYSV", b"/dev/zero ", b"/[aio] ", b"/anon_hugepage ")
_NAMESPACES = ("mnt", "net", "pid", "user", "uts", "ipc", "time", "cgroup")


@dataclass
class OpenResources:
    """Holds the result of inspecting a task: what its processes have open, and the obstacles to a move."""

    host_pids: dict[int, int] = field(default_factory=dict)  # each process's PID on the host, by its PID in the task
    # Each process's parent, by PIDs in the task; the root has none.
    parents: dict[int, int] = field(default_factory=dict)
    # Each file, with the phrase that names a process that has it.
    files: dict[OpenFile, str] = field(default_factory=dict)
    kernel_files: set[OpenFile] = field(default_factory=set)  # files in /proc, /sys and /dev, which every host has
    kernel_features: set[str] = field(default_factory=lambda: set(kernel_features.needed_by_every_task()))
    # Anonymous memory, counted as in an image: a page that processes share since a fork counts for each of them.
    private_bytes: int = 0
    obstacles: list[Reason] = field(default_factory=list)
    notes: list[Reason] = field(default_factory=list)  # remarks that do not keep the task from moving
    # Each file, with a link in /proc that leads to it.
    proc_links: list[tuple[OpenFile, str]] = field(default_factory=list)
    # The same for the host's files that have been deleted.
    deleted: list[tuple[OpenFile, str]] = field(default_factory=list)
    # The size of each deleted file that a running task has open or mapped, by inode. CRIU copies these in the freeze.
    deleted_bytes: dict[int, int] = field(default_factory=dict)
    # Those obstacles that concern files which the user helper does not check. A restored copy must have none.
    unchecked_file_obstacles: list[Reason] = field(default_factory=list)
    locks: list[FileLock] = field(default_factory=list)  # the locks on files outside the pod
    locked_paths: set[bytes] = field(default_factory=set)  # the paths of the locked files
    # The mapped files that may hold a lock without having a descriptor, by inode.
    mapped_files: dict[str, OpenFile] = field(default_factory=dict)
    name_caches: dict[bytes, str] = field(default_factory=dict)  # nscd's cache files, each with its link in /proc
    open_sockets: dict[str, sockets.OpenSocket] = field(default_factory=dict)  # by inode
    # What the task watches for file events. This is filled in only for a running task.
    watches: file_watches.WatchedInodes = field(default_factory=file_watches.WatchedInodes)
    host_writes: tuple[HostWrite, ...] = ()  # The keeper knows these, and /proc does not.
    home_watches: tuple[bytes, ...] = ()  # as in `RuntimeState`
    supplements: dict[str, str] = field(default_factory=dict)  # why the running task needs each supplement, by name

    def expected_state(self) -> ExpectedProcessState:
        return ExpectedProcessState(frozenset(self.kernel_files), self.parents)


def inspect(
    host_pids: list[int], spec: TaskSpec, isolation: Isolation, *, frozen: bool = True, is_copy: bool = False
) -> OpenResources:
    """Inspect a task's processes. `frozen` says that CRIU has stopped them, so that they cannot change meanwhile.

    In a restored copy, locks and connections are not examined, because the source has done that.
    """
    resources, processes = OpenResources(), []
    for host_pid in host_pids:
        with suppress(ProcessLookupError):  # A process of a running task may end at any time.
            processes.append(_Process(resources, host_pid, isolation))
    processes = [process for process in processes if process.pid >= isolation.lowest_pid]
    members = {process.host_pid: process.pid for process in processes}
    # Leave zombies out: a plain process's tree lists them, but the cgroup of its copy will not.
    living = (process for process in processes if not process.is_zombie)
    resources.parents = {process.pid: members[process.parent] for process in living if process.parent in members}
    roots = [process for process in processes if process.parent not in members]
    shepherd = isolation.shepherd(roots[0].host_pid) if roots else None
    for other in roots[1:] if frozen and shepherd else ():  # CRIU would silently leave such a process out.
        other.refuse(ReasonCode.OUTSIDER, f"does not descend from the task's first process. {REMEDY_END}")
    with suppress(FileNotFoundError, ProcessLookupError):
        usual = _confinement(shepherd or "self")
        for process in processes:
            with suppress(FileNotFoundError, ProcessLookupError):
                process.inspect(spec, usual, frozen, with_locks=not is_copy)
    if not frozen:
        resources.watches = file_watches.watched_by(resources.host_pids.values())
    resources.obstacles += () if is_copy else _locks_of_mappings(resources)
    if resources.host_pids and isolation.has_own_network and not is_copy:
        resources.obstacles += sockets.obstacles(shepherd or processes[0].host_pid, resources.open_sockets, spec)
    resources.obstacles = list(dict.fromkeys(resources.obstacles))
    return resources


def pids_of(host_pids: list[int], isolation: Isolation) -> dict[int, int]:
    """Return each process's PID on the host by its PID in the task, as in `OpenResources.host_pids`."""
    found = {}
    for host_pid in host_pids:
        with suppress(ProcessLookupError):
            found[_Process(OpenResources(), host_pid, isolation).pid] = host_pid
    return found


def _locks_of_mappings(resources: OpenResources) -> Iterator[Reason]:
    """Yield an obstacle for each flock that only a mapping keeps alive, since CRIU does not see such a lock.

    /proc/locks is slow to read, so it is read only if a mapping could hold a lock.
    """
    locks = _FLOCK.findall(read("/proc/locks")) if resources.mapped_files else []
    for file in (resources.mapped_files.get(inode) for pid, inode in locks if int(pid) in resources.host_pids.values()):
        if file and file.path not in resources.locked_paths:
            problem = f"{resources.files[file]} holds a lock on {display_path(file.path)} through a mapping"
            yield Reason(ReasonCode.SHARED_LOCK, f"{problem}, which a move would drop. Move it once it lets go.")


def _confinement(pid: int | str) -> dict[str, str]:
    """Return a process's root, namespaces and security profile, keyed by the phrase that reports a difference."""
    folder = f"/proc/{pid}"
    found = {"runs in a chroot": os.readlink(f"{folder}/root")}
    for kind in _NAMESPACES:
        found[f"has a {kind} namespace of its own"] = os.readlink(f"{folder}/ns/{kind}")
    # The other parts of an SELinux label differ between logins, and restrict no unconfined process.
    label = selinux.label_of(pid)
    return found | {"runs under an AppArmor or SELinux profile": selinux.type_in(label) or label}


def _is_deleted(path: bytes, link: str) -> bool:
    """Return whether an open file has been deleted.

    A real name can end in " (deleted)" too, and on an overlay a replaced file keeps its link count.
    """
    if not path.endswith(syscalls.DELETED):
        return False
    with suppress(PermissionError):
        return not (os.stat(link).st_nlink and os.path.lexists(path))
    return True


def _open_file(path: bytes, link: str, access: Access) -> OpenFile:
    reads = access is Access.WRITE and bool(os.lstat(link).st_mode & 0o400)
    return OpenFile(path, Access.READ if path == b"/" else access, reads)


def _permits(status: os.stat_result, user: User, file: OpenFile) -> bool:
    """Return whether the mode of a file in /proc, /sys or /dev lets the user open it.

    These files have no ACLs, and their owners differ from host to host.
    """
    shift = 6 if status.st_uid == user.uid else 3 if status.st_gid in (user.gid, *user.groups) else 0
    needed = {Access.READ: 4, Access.WRITE: 6 if file.also_reads else 2, Access.CWD: 1}[file.access]
    return user.uid == 0 or status.st_mode >> shift & needed == needed


class _Process:
    """Inspects one process, and adds what it finds to the task's `OpenResources`."""

    def __init__(self, resources: OpenResources, host_pid: int, isolation: Isolation) -> None:
        self._resources, self._isolation = resources, isolation
        self.host_pid, self.folder = host_pid, f"/proc/{host_pid}"
        self._status = process_info.status_fields(host_pid)
        if "NSpid" not in self._status:
            raise ProcessLookupError
        self.pid = isolation.inner_pid(self._status["NSpid"])
        self._holder = f"Its process {self.pid} ({self._status['Name']})"
        self.parent = int(self._status["PPid"])
        self.is_zombie = self._status["State"].startswith("Z")

    def inspect(self, spec: TaskSpec, usual: dict[str, str], frozen: bool, *, with_locks: bool) -> None:
        """Inspect the process's ids, descriptors and mappings. `usual` is the confinement that it should have."""
        self._resources.host_pids[self.pid], self._spec, self._user = self.host_pid, spec, spec.user
        self._frozen = frozen
        sizes = (self._status.get(name, "0").split()[0] for name in ("RssAnon", "VmSwap"))
        self._resources.private_bytes += 1024 * sum(map(int, sizes))
        self._check_credentials(spec, frozen)
        if self.is_zombie and self._status["Threads"] != "1":
            problem = "has ended its first thread and not the rest, which CRIU cannot save."
            self.refuse(ReasonCode.MAIN_THREAD_GONE, problem)
        for words in [words for words, value in _confinement(self.host_pid).items() if value != usual[words]][:1]:
            self.refuse(ReasonCode.CONFINED, f"{words}, which cannot follow it. {REMEDY_END}")
        self._inspect_path(f"{self.folder}/cwd", Access.CWD)
        files = {}
        for fd, target in descriptor_table.targets(self.host_pid):
            with suppress(FileNotFoundError):
                if self._inspect_descriptor(fd, target):
                    files[fd] = target
        for fd, fdinfo in descriptor_table.infos(self.host_pid, files).items() if with_locks else ():
            if "lock:" in fdinfo:
                self._add_locks(fd, files[fd], fdinfo)
        with open(f"{self.folder}/maps", "rb") as maps:
            areas = _MAPPED_FILE.findall(maps.read())
        # Keep every shared mapping, because one mapping of a file may be writable while another is not.
        distinct = {(file, kind, start if kind == b"s" else b""): (start, end) for start, end, kind, file, _ in areas}
        for (file, sharing, _), (start, end) in distinct.items():
            link = f"{self.folder}/map_files/{start.decode()}-{end.decode()}"
            with suppress(FileNotFoundError):
                writable = sharing == b"s" and os.lstat(link).st_mode & 0o200
                if self._inspect_path(link, Access.WRITE if writable else Access.READ) and (writable or not frozen):
                    self._resources.mapped_files[file.split()[1].decode()] = self._resources.proc_links[-1][0]

    def _check_credentials(self, spec: TaskSpec, frozen: bool) -> None:
        user, status, remedy = spec.user, self._status, "The task can move once that program has ended."
        groups = {*map(int, f"{status['Gid']} {status['Groups']}".split())}
        if user.uid and ({*status["Uid"].split()} != {str(user.uid)} or not groups <= {user.gid, *user.groups}):
            self.refuse(ReasonCode.FOREIGN_IDS, f"runs with ids other than {user.name}'s. {remedy}")
        elif user.uid and int(status["CapPrm"], 16):
            self.refuse(ReasonCode.FOREIGN_IDS, f"has capabilities. {remedy}")
        if status["TracerPid"] != "0" and not frozen:  # A frozen task's tracer is CRIU.
            self.refuse(ReasonCode.TRACED, "has a debugger attached. The task can move once that has detached.")
        if status.get("Seccomp", "0") != "0":
            self._resources.kernel_features.add("seccomp")

    def _inspect_descriptor(self, fd: int, target: bytes) -> bool:
        """Record or refuse a descriptor. Return whether it was recorded as a file of the host's."""
        link = f"{self.folder}/fd/{fd}"
        if target.startswith(b"socket:"):
            self._inspect_socket(target[8:-1].decode(), fd)
        elif known := _KNOWN_TO_CRIU.match(target):
            self._resources.kernel_features.add(known[1].decode())
        # The supplement for message queues carries or refuses a queue.
        elif not target.startswith(b"pipe:") and not is_queue(link, target):
            return self._inspect_path(link, Access.WRITE if os.lstat(link).st_mode & 0o200 else Access.READ, target)
        return False

    def _add_locks(self, fd: int, target: bytes, fdinfo: str) -> None:
        for kind, mode, start, end in _LOCK.findall(fdinfo):
            self._resources.locked_paths.add(target)
            path, length = display_path(target), int(end) - int(start) + 1 if end.isdigit() else 0
            lock = FileLock(self.pid, fd, kind, mode == "WRITE", int(start), length, path, self._holder, target)
            self._resources.locks.append(lock)

    def _inspect_socket(self, inode: str, fd: int) -> None:
        if inode not in self._resources.open_sockets:
            with suppress(OSError):  # The socket has been closed.
                self._resources.open_sockets[inode] = opened = sockets.describe(self.host_pid, fd, self._holder)
                if opened.family == socket.AF_INET6:
                    self._resources.kernel_features.add("IPv6")
                elif opened.family == socket.AF_UNIX and sockets.has_descriptors_waiting(self.host_pid, fd):
                    problem = "has been sent a descriptor that it has not taken yet."
                    self._refuse_file(TRANSIENT, f"{problem} Try again soon.")

    def _inspect_path(self, link: str, access: Access, path: bytes = b"") -> bool:
        """Record or refuse what a link in /proc leads to. Return whether it was recorded as a file of the host's."""
        path = path or os.readlink(os.fsencode(link))
        stays = "A task that needs it stays where it is."
        if path.endswith(syscalls.DELETED) and not (self._frozen or path.startswith(_MADE_BY_KERNEL)):
            with suppress(PermissionError):
                status = os.stat(link)
                self._resources.deleted_bytes[status.st_ino] = status.st_blocks * 512
        if path.startswith(b"anon_inode:"):
            kind = display_path(path[11:].strip(b"[]"))
            self.refuse(ReasonCode.KERNEL_OBJECT, f"holds an object of type {kind}, which cannot be saved. {stays}")
        elif _TERMINAL.fullmatch(path):
            if not self._isolation.has_own_terminals:
                remedy = "Start it with nohup, or `sojourn run`."
                self.refuse(ReasonCode.TERMINAL, f"has the terminal {display_path(path)} open. {remedy}")
            elif not path.startswith((b"/dev/pts/", b"/dev/ptmx")) and path != b"/dev/tty":
                self._refuse_file(ReasonCode.DEVICE, f"has {display_path(path)} open. {stays}")
        elif not path.startswith(b"/") or self._isolation.travels(self._spec, path):
            pass
        elif path in self._isolation.replaced_files:
            self._refuse_file(TRANSIENT, f"is reading {display_path(path)}. Try again soon.")
        # CRIU puts a deleted file's content into its images.
        elif _is_deleted(path, link) and not _OF_A_PROCESS.match(path):
            self._inspect_deleted(path, link, access)
        elif access is Access.READ and path.rpartition(b"/")[0] in self._isolation.name_cache_folders:
            self._resources.name_caches[path] = link
        elif _SILLY_RENAMED.search(path):
            problem = f"has a deleted file open, which the share keeps as {display_path(path)} only for this host."
            self._refuse_file(ReasonCode.FILE_UNLINKED, f"{problem} Keep such files in the task's own /tmp.")
        elif path.startswith(b"/dev/") and not within(path, (*_STANDARD, b"/dev/shm")) and access is not Access.CWD:
            self._refuse_file(ReasonCode.DEVICE, f"has {display_path(path)} open. {stays}")
        else:
            return self._add_file(path, link, access)
        return False

    def _inspect_deleted(self, path: bytes, link: str, access: Access) -> None:
        if not path.startswith(_MADE_BY_KERNEL):
            self._resources.deleted.append((_open_file(path, link, access), link))
            with suppress(PermissionError):  # The file is on a user's FUSE mount, which has no devices.
                # On another host, the device's number may mean another device.
                if stat.S_IFMT(os.stat(link).st_mode) in (stat.S_IFCHR, stat.S_IFBLK):
                    self._refuse_file(ReasonCode.DEVICE, f"has {display_path(path)} open. {REMEDY_CLOSE}")
        if path.startswith(b"/secretmem "):
            problem = "has secret memory, which cannot be saved."
            self.refuse(ReasonCode.KERNEL_OBJECT, f"{problem} A task that needs it stays.")
        elif path.startswith(b"/memfd:"):
            self._resources.kernel_features.add("memfd")
        elif path.startswith(b"/SYSV"):
            self._resources.kernel_features.add("SysV IPC")
            if not self._isolation.has_own_ipc:
                self.refuse(ReasonCode.SHARED_MEMORY, "uses SysV memory of this host's. Start it with `sojourn run`.")

    def _add_file(self, path: bytes, link: str, access: Access) -> bool:
        """Record an open file. Return False if it is one of the kernel's files, which every host has."""
        file = _open_file(path, link, access)
        if within(path, _STANDARD):
            self._resources.kernel_files.add(file)
            if not _OF_A_PROCESS.match(path) and not _permits(os.stat(link), self._user, file):
                problem = f"which {self._user.name} may not open on {socket.gethostname()}"
                self._refuse_file(ReasonCode.FILE_CLOSED, f"has {display_path(path)} open, {problem}. {REMEDY_CLOSE}")
            return False
        self._resources.files.setdefault(file, self._holder)
        self._resources.proc_links.append((file, link))
        return True

    def _refuse_file(self, code: ReasonCode, predicate: str) -> None:
        """Add an obstacle that also counts against a restored copy, because the user helper does not check the file."""
        self.refuse(code, predicate)
        self._resources.unchecked_file_obstacles.append(self._resources.obstacles[-1])

    def refuse(self, code: ReasonCode, predicate: str) -> None:
        """Add an obstacle. `predicate` completes a sentence whose subject is this process."""
        self._resources.obstacles.append(Reason(code, f"{self._holder} {predicate}"))
