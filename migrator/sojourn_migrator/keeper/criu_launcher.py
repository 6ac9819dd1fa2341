"""Starts CRIU for a keeper, under the ids of the task's user. criu_preload.c explains why."""

import asyncio
import os
import resource
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from sojourn.model.record import User
from sojourn.model.tasks import TaskSpec
from sojourn_migrator.keeper.terminal import PATH
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.child_processes import TOOL_ENVIRONMENT, ChildProcesses, execute
from sojourn_migrator.native import programs


class CriuCommand(NamedTuple):
    """Describes how to run CRIU for one dump or restore."""

    arguments: list[str]
    fds: set[int]
    tracer_fd: int  # the socket on which CRIU takes requests to make system calls in the task
    spec: TaskSpec
    is_restore: bool = False


def exec_criu(command: CriuCommand) -> None:
    """Replace the calling process, which must be a child of the keeper, with CRIU."""
    os.setgroups((user := command.spec.user).groups)
    # A huge page could extend from memory that CRIU fills into lazy pages, which must stay missing. CRIU allows huge
    # pages again at the end of the restore.
    syscalls.disable_huge_pages()
    preload_fd = programs.memfd_of(programs.CRIU_PRELOAD)
    preload = {"LD_PRELOAD": f"/proc/self/fd/{preload_fd}", "SOJOURN_IDS": f"{user.uid}:{user.gid}"}
    preload |= {"SOJOURN_TRACER": str(command.tracer_fd)}
    preload |= {"SOJOURN_TERMINAL": PATH} if command.spec.tty else {}
    preload |= {"SOJOURN_RESTORES": "1"} if command.is_restore else {}
    execute(command.arguments, {*command.fds, command.tracer_fd, preload_fd}, TOOL_ENVIRONMENT | preload)


def spawn(
    children: ChildProcesses, command: CriuCommand, prepare: Callable[[], None]
) -> tuple[int, asyncio.Future[int]]:
    """Start CRIU in a child that first calls `prepare`. Return its PID and a future of its exit status."""

    def child() -> None:
        prepare()
        exec_criu(command)

    return children.fork(child)


def fail_writes(children: ChildProcesses, pid: int, user: User) -> None:
    """End a dump early by setting CRIU's file size limit to zero.

    CRIU fails at its next write, as it would on a full disk, and removes its parasite code from the task.
    """

    # Nothing waits for the result, unlike in the CPU limit's supplement. So a child changes its ids, and not the
    # keeper.
    def child() -> None:
        syscalls.become_user(user)  # without CAP_SYS_RESOURCE, only a process with the same ids may set a limit
        with suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, 0))

    children.fork(child)
