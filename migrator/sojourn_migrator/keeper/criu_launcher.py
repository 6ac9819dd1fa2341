"""Starts CRIU for a keeper, under the ids of the task's user. criu_preload.c says why."""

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
from sojourn_migrator.linux.children import TOOL_ENVIRONMENT, Children, execute
from sojourn_migrator.native import programs


class Command(NamedTuple):
    arguments: list[str]
    fds: set[int]
    tracer_fd: int  # the socket on which it takes requests for calls in the task
    spec: TaskSpec
    restores: bool = False


def become(command: Command) -> None:
    """In a child. It does not return."""
    os.setgroups((user := command.spec.user).groups)
    # A huge page could reach from memory that CRIU fills into what must stay missing. It undoes this in the end.
    syscalls.forgo_huge_pages()
    preload_fd = programs.copy_of(programs.CRIU_PRELOAD)
    preload = {"LD_PRELOAD": f"/proc/self/fd/{preload_fd}", "SOJOURN_IDS": f"{user.uid}:{user.gid}"}
    preload |= {"SOJOURN_TRACER": str(command.tracer_fd)}
    preload |= {"SOJOURN_TERMINAL": PATH} if command.spec.tty else {}
    preload |= {"SOJOURN_RESTORES": "1"} if command.restores else {}
    execute(command.arguments, {*command.fds, command.tracer_fd, preload_fd}, TOOL_ENVIRONMENT | preload)


def spawn(children: Children, command: Command, prepare: Callable[[], None]) -> tuple[int, asyncio.Future[int]]:
    """Returns the PID of CRIU, and the future of its exit status."""

    def child() -> None:
        prepare()
        become(command)

    return children.fork(child)


def fail_writes(children: Children, pid: int, user: User) -> None:
    """Ends a dump early. CRIU fails at its next write, as on a full disk, and takes its code out of the task again."""

    # Unlike the CPU limit's supplement, this need not wait for the result, so it forks and the keeper keeps root's ids.
    def child() -> None:
        syscalls.become(user)  # without CAP_SYS_RESOURCE, only a process with the same ids may set a limit
        with suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, 0))

    children.fork(child)
