"""Defines the steps of a supplement, and the views of a task that those steps receive."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar, get_args

from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.tasks import TaskSpec
from sojourn.system.procfs import read
from sojourn_migrator.criu.installation import CriuInstallation
from sojourn_migrator.inspection.isolation import Isolation
from sojourn_migrator.linux import descriptor_table, process_info, remote_syscalls
from sojourn_migrator.linux.child_processes import ChildProcesses
from sojourn_migrator.linux.remote_syscalls import Syscall, Tracer
from sojourn_migrator.refusal import TRANSIENT, Refusal

S = TypeVar("S")
_FLAGS = re.compile(r"^flags:\t(\d+)", re.MULTILINE)
KERNEL_STATE = ReasonCode.KERNEL_STATE  # the reason code for kernel state that a move cannot carry


class Descriptor(NamedTuple):
    """Identifies one file descriptor of one of the task's processes."""

    pid: int
    fd: int
    target: bytes  # the text of the descriptor's link in /proc

    def fdinfo(self) -> str:
        return read(f"/proc/{self.pid}/fdinfo/{self.fd}")

    def flags(self, fdinfo: str = "") -> int:
        match = _FLAGS.search(fdinfo or self.fdinfo())
        return int(match[1], 8) if match else 0

    @property
    def link(self) -> str:
        return f"/proc/{self.pid}/fd/{self.fd}"


@dataclass
class TaskProcesses:
    """Describes a task's living processes, by the PIDs that the caller's /proc shows.

    Each list is read from /proc on its first use, and is then cached.
    """

    pids: list[int]
    spec: TaskSpec
    root: int  # the PID at the root of the process tree
    isolation: Isolation
    # `inspect` adds folders that the destination must have, though no descriptor shows them. Each is mapped to a
    # process that needs it.
    needed_folders: dict[bytes, int] = field(default_factory=dict, init=False)
    watched_paths: set[bytes] = field(default_factory=set, init=False)  # the host's files that inotify watches

    @cached_property
    def shepherd(self) -> int | None:
        """Return the shepherd's PID, which is among `pids`, or None for a plain process, which has no shepherd."""
        return self.isolation.shepherd(self.root)

    @cached_property
    def descriptors(self) -> list[Descriptor]:
        descriptors = []
        for pid in self.pids:
            with suppress(FileNotFoundError, ProcessLookupError):  # A running task may end a process meanwhile.
                descriptors += [Descriptor(pid, fd, target) for fd, target in descriptor_table.targets(pid)]
        return descriptors

    @cached_property
    def first_fdinfos(self) -> dict[Descriptor, str]:
        """Return the fdinfo of each descriptor but sockets, as it was at the first use of this property."""
        found: dict[Descriptor, str] = {}
        for pid, group in groupby(self.descriptors, attrgetter("pid")):
            files = {file.fd: file for file in group if not file.target.startswith(b"socket:")}
            found |= {files[fd]: text for fd, text in descriptor_table.infos(pid, files).items()}
        return found

    @cached_property
    def threads(self) -> dict[int, int]:
        """Return the PID of each thread's process, by thread id. The shepherd is left out."""
        return {thread: pid for pid in self.pids if pid != self.shepherd for thread in process_info.threads(pid)}

    @property
    def injectable_threads(self) -> dict[int, int]:
        """Return the part of `threads` in which the tracer can make system calls: all on x86-64, and otherwise none.

        On x86-64, `InterruptedCalls` refuses a task with any other thread before another supplement is saved.
        """
        return self.threads if remote_syscalls.SUPPORTED else {}

    @cached_property
    def statuses(self) -> dict[int, dict[str, str]]:
        """Return the fields of each thread's status file, without the shepherd and threads that have just ended."""
        statuses = {thread: process_info.status_fields(pid, thread) for thread, pid in self.threads.items()}
        return {thread: fields for thread, fields in statuses.items() if fields}

    def refreshed(self) -> "TaskProcesses":
        """Return a view of the same processes that reads /proc anew."""
        return TaskProcesses(self.pids, self.spec, self.root, self.isolation)

    def syscall(self, thread: int, name: str | int, *arguments: int | bytes | bytearray) -> Syscall:
        """Return a system call for the tracer to make in one of `threads`."""
        return Syscall(self.threads[thread], thread, name, arguments)

    def describe(self, pid: int) -> str:
        """Return the subject of a sentence about a process, with the PID by which the task knows the process."""
        status = process_info.status_fields(pid)
        return f"Its process {self.isolation.inner_pid(status.get('NSpid', str(pid)))} ({status.get('Name', 'gone')})"

    def reason(self, code: ReasonCode, pid: int, predicate: str) -> Reason:
        """Return a reason against the move. Its message names the process and continues with `predicate`."""
        return Reason(code, f"{self.describe(pid)} {predicate}")

    def refusal(self, code: ReasonCode, pid: int, predicate: str) -> Refusal:
        return Refusal([self.reason(code, pid, predicate)])

    def transient_refusal(self, pid: int, predicate: str) -> Refusal:
        """Return the refusal for a state that the process should soon leave."""
        return self.refusal(TRANSIENT, pid, f"{predicate}. Try again soon.")

    def require_x86(self, pid: int, predicate: str) -> None:
        """Refuse the process for the state that `predicate` describes, unless the tracer can make system calls."""
        if not remote_syscalls.SUPPORTED:
            problem = f"{predicate}, which Sojourn can carry only on x86-64."
            raise self.refusal(KERNEL_STATE, pid, f"{problem} The task can move once that has ended.")


@dataclass
class StoppedTask(TaskProcesses):
    """Describes a task that CRIU has stopped, as its keeper sees it. These PIDs are the same on every host."""

    tracer: Tracer  # It makes system calls only if `remote_syscalls.SUPPORTED`.
    children: ChildProcesses
    criu: CriuInstallation
    images: Path
    network_fd: int
    # `save` adds the names of the resources that CRIU is to record as external, without examining them.
    external: list[str] = field(default_factory=list)


class Supplement(Generic[S]):
    """Handles one kind of kernel state that CRIU's images leave out or get wrong.

    Every step but `inspect` runs in the keeper during the freeze, so it must cost next to nothing for a task that has
    no such state. `inspect` and `save` raise `Refusal` for state that cannot be carried.

    The type argument is what `save` returns, and may be any type that msgspec can decode. It is None for a supplement
    that only checks. The names of the saved fields are stored in checkpoints and sent to other hosts.
    """

    # The name of its image and feature, in lower-case words with hyphens. It is stored, so it never changes.
    name: str
    saved_as: type[S]  # the subclass's type argument
    # Whether `roll_back` is still correct after the task has run on, which happens if CRIU is killed during the dump.
    rolls_back_late = False

    def __init_subclass__(cls) -> None:
        (cls.saved_as,) = get_args(vars(cls)["__orig_bases__"][0])

    def inspect(self, task: TaskProcesses) -> str | None:
        """Return a clause "it has ..." if a running task needs this supplement.

        This step runs in the migrator during the pre-flight check, and must change nothing.
        """
        return None

    async def save(self, task: StoppedTask) -> S | None:
        """Return the task's state, or None if it has none. A failure must leave the task as it was.

        This step runs before CRIU reads the task, while the pod's link is down.
        """
        return None

    def patch(self, task: StoppedTask, saved: S) -> None:
        """Change the images that CRIU has written, or complete `saved` from them. This may raise `Refusal`."""

    def is_needed(self, saved: S) -> bool:
        """Return whether a destination that lacks this supplement must be refused. This is called after `patch`."""
        return True

    async def roll_back(self, task: StoppedTask, saved: S) -> None:
        """Undo what `save` and CRIU have changed, just before the task resumes on the source."""

    async def before_restore(self, task: StoppedTask, saved: S) -> None:
        """Prepare a restore before CRIU reads the images. The task has no process yet, so its PIDs are free."""

    async def after_namespaces(self, task: StoppedTask, saved: S) -> None:
        """Prepare a pod's restore once the shepherd has its namespaces, before other processes or descriptors exist."""

    async def restore(self, task: StoppedTask, saved: S) -> None:
        """Set the state in the restored copy just before it runs, with its link down. A failure rolls the move back."""
