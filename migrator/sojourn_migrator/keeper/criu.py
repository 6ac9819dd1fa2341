"""Starts CRIU for a keeper, under the ids of the task's user. guise.c says why."""

import asyncio
import os
import resource
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from sojourn.model import TaskSpec, User
from sojourn_migrator import linux
from sojourn_migrator.keeper import programs
from sojourn_migrator.keeper.children import TOOL_ENVIRONMENT, Children, execute
from sojourn_migrator.keeper.terminal import PATH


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
    linux.forgo_huge_pages()
    guise_fd = programs.copy_of(programs.GUISE)
    guise = {"LD_PRELOAD": f"/proc/self/fd/{guise_fd}", "SOJOURN_IDS": f"{user.uid}:{user.gid}"}
    guise |= {"SOJOURN_TRACER": str(command.tracer_fd)}
    guise |= {"SOJOURN_TERMINAL": PATH} if command.spec.tty else {}
    guise |= {"SOJOURN_RESTORES": "1"} if command.restores else {}
    execute(command.arguments, {*command.fds, command.tracer_fd, guise_fd}, TOOL_ENVIRONMENT | guise)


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
        linux.become(user)  # without CAP_SYS_RESOURCE, only a process with the same ids may set a limit
        with suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, 0))

    children.fork(child)
