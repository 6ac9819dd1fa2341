"""What a supplement is, and what it is given to work with."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar, get_args

from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.tasks import TaskSpec
from sojourn.system.procfs import read
from sojourn_migrator.criu.installation import CriuInstallation
from sojourn_migrator.inspection.isolation import Isolation
from sojourn_migrator.linux import process_info, remote_syscalls
from sojourn_migrator.linux.child_processes import ChildProcesses
from sojourn_migrator.linux.remote_syscalls import Syscall, Tracer
from sojourn_migrator.refusal import TRANSIENT, Refusal

S = TypeVar("S")
_FLAGS = re.compile(r"^flags:\t(\d+)", re.MULTILINE)
UNCARRIED = ReasonCode.KERNEL_STATE  # the code of a refusal of state that cannot be carried


class Descriptor(NamedTuple):
    pid: int
    fd: int
    target: bytes  # what its link in /proc says

    def info(self) -> str:
        return read(f"/proc/{self.pid}/fdinfo/{self.fd}")

    def flags(self) -> int:
        found = _FLAGS.search(self.info())
        return int(found[1], 8) if found else 0

    @property
    def link(self) -> str:
        return f"/proc/{self.pid}/fd/{self.fd}"


@dataclass
class Processes:
    """A task's living processes, by the PIDs that the caller's /proc shows. Each list is read once."""

    pids: list[int]
    spec: TaskSpec
    root: int  # of the process tree
    isolation: Isolation
    # `inspect` adds folders that the destination must have, though no descriptor shows them. Each is mapped to a
    # process that needs it.
    needed_folders: dict[bytes, int] = field(default_factory=dict, init=False)

    @cached_property
    def shepherd(self) -> int | None:
        """The shepherd's PID, which is among `pids`. A plain process has no shepherd."""
        return self.isolation.shepherd(self.root)

    @cached_property
    def descriptors(self) -> list[Descriptor]:
        descriptors = []
        for pid in self.pids:
            with suppress(FileNotFoundError, ProcessLookupError):  # A running task may end a process meanwhile.
                for fd in os.listdir(f"/proc/{pid}/fd"):
                    if target := process_info.link_target(pid, f"fd/{fd}"):
                        descriptors.append(Descriptor(pid, int(fd), target))
        return descriptors

    @cached_property
    def threads(self) -> dict[int, int]:
        """The process of each thread, apart from the shepherd."""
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

    def syscall(self, thread: int, name: str | int, *arguments: int | bytes | bytearray) -> Syscall:
        """Return a system call for the tracer to make in one of `threads`."""
        return Syscall(self.threads[thread], thread, name, arguments)

    def holder(self, pid: int) -> str:
        """The subject of a sentence about a process, with the PID that the task knows it by."""
        status = process_info.status_fields(pid)
        return f"Its process {self.isolation.inner_pid(status.get('NSpid', str(pid)))} ({status.get('Name', 'gone')})"

    def reason(self, code: ReasonCode, pid: int, predicate: str) -> Reason:
        """Return a reason against the move. Its message names the process and continues with `predicate`."""
        return Reason(code, f"{self.holder(pid)} {predicate}")

    def refusal(self, code: ReasonCode, pid: int, predicate: str) -> Refusal:
        return Refusal([self.reason(code, pid, predicate)])

    def transient_refusal(self, pid: int, predicate: str) -> Refusal:
        """Return the refusal for a state that the process should soon leave."""
        return self.refusal(TRANSIENT, pid, f"{predicate}. Try again soon.")

    def require_x86(self, pid: int, predicate: str) -> None:
        """Refuse the process for the state that `predicate` describes, unless the tracer can make system calls."""
        if not remote_syscalls.SUPPORTED:
            problem = f"{predicate}, which Sojourn can carry only on x86-64."
            raise self.refusal(UNCARRIED, pid, f"{problem} The task can move once that has ended.")


@dataclass
class Stopped(Processes):
    """A task that CRIU has stopped, as its keeper sees it. Its PIDs are the same on every host."""

    tracer: Tracer  # it can make calls only where `tracing.SUPPORTED`
    children: ChildProcesses
    criu: CriuInstallation
    images: Path
    network_fd: int
    external: list[str] = field(default_factory=list)  # `save` adds what CRIU is to note by this name, and not examine


class Supplement(Generic[S]):
    """One kind of kernel state that CRIU's images leave out, or get wrong.

    All but `look` run in the keeper during the freeze, so they must cost next to nothing for a task that has no such
    state. `look` and `save` raise `Refusal` for what cannot be carried.
    """

    name: str  # of its image and of its feature, in lower-case words with hyphens. It is stored, so it never changes.
    saved_as: type[S]  # any type that msgspec can decode
    rolls_back_late = False  # `roll_back` is still right once the task runs, as it does if CRIU is killed in the dump

    def __init_subclass__(cls) -> None:
        (cls.saved_as,) = get_args(vars(cls)["__orig_bases__"][0])

    def look(self, task: Processes) -> str | None:
        """Returns "it has ..." if a running task needs this. It runs in the migrator, and touches nothing."""
        return None

    async def save(self, task: Stopped) -> S | None:
        """Runs before CRIU reads the task, with the pod's link down. If it fails, it must leave the task as it was."""
        return None

    def mend(self, task: Stopped, saved: S) -> None:
        """Changes the images that CRIU has written, or completes `saved` from them. It may raise `Refusal`."""

    def is_needed(self, saved: S) -> bool:
        """Says after `mend` whether a destination that lacks this supplement must be refused."""
        return True

    async def roll_back(self, task: Stopped, saved: S) -> None:
        """Undoes what `save` and CRIU have changed, just before the task goes on where it is."""

    async def precede(self, task: Stopped, saved: S) -> None:
        """Runs in a restore before CRIU reads the images. The task has no process yet, so its PIDs are free."""

    async def prepare(self, task: Stopped, saved: S) -> None:
        """Runs in a pod's restore once the shepherd has its namespaces, before any other process or descriptor."""

    async def restore(self, task: Stopped, saved: S) -> None:
        """Runs just before the restored copy does, with its link still down. A failure rolls the move back."""
