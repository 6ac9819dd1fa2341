"""Answers `sojourn cp` on the host that has the task, on which it has ended, or that has a copy of its results."""

import asyncio
import os
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import task_requests
from sojourn.model.reasons import ReasonCode
from sojourn.model.record import User
from sojourn.model.tasks import innermost_folder
from sojourn.system import loop_numbers
from sojourn_migrator.linux import syscalls
from sojourn_migrator.messages import keeper, results
from sojourn_migrator.own_folders import image, reader
from sojourn_migrator.refusal import display_path
from sojourn_migrator.service.result_copies import ResultStore
from sojourn_migrator.tasks.manager import TaskManager
from sojourn_migrator.tasks.task import Task

T = TypeVar("T")
_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_IDLE_SECONDS = 3.0  # An ended task's image stays mounted for this long after a request.


class CopyOut:
    """Each request stands alone and names its file by path, so a copy goes on when the task moves or ends."""

    def __init__(self, tasks: TaskManager, copies: ResultStore) -> None:
        self._tasks, self._copies = tasks, copies
        self._mounts: dict[str, tuple[int, asyncio.TimerHandle]] = {}  # The mounted images of ended tasks, by pod.
        self._mounting = asyncio.Lock()

    async def list_path(
        self, user: User, request: task_requests.ListOwnPath, copy: Task | None = None
    ) -> task_requests.OwnListing:
        task = copy or await self._tasks.idle_task_for(request.task, user)
        return await self._read(user, task, request.path, partial(reader.list_path, after=request.after))

    async def read_part(
        self, user: User, request: task_requests.ReadOwnFile, copy: Task | None = None
    ) -> task_requests.OwnFilePart:
        task = copy or await self._tasks.idle_task_for(request.task, user)
        return await self._read(user, task, request.path, partial(reader.read_part, offset=request.offset))

    async def list_copied_path(self, user: User, call: results.ListCopiedPath) -> task_requests.OwnListing:
        return await self.list_path(user, call.request, self._copies.task_for(call.request.task, call.epoch, user))

    async def read_copied_part(self, user: User, call: results.ReadCopiedFile) -> task_requests.OwnFilePart:
        return await self.read_part(user, call.request, self._copies.task_for(call.request.task, call.epoch, user))

    async def _read(self, user: User, task: Task, path: bytes, work: Callable[[int, bytes], T]) -> T:
        folders = image.folders_in_pod(task.spec, task.handle.has_own_image)
        place = innermost_folder(path, folders)
        if place is None or b"\0" in path or not task.spec.is_own(path):
            names = ", ".join(map(display_path, task.spec.own_folders))
            problem = f"{display_path(path)} is not in the own folders of {task.id}, which are {names}."
            raise SojournError(f"{problem} Use cp for other files.", ErrorKind.USAGE)
        try:
            with syscalls.closing_fd(await self._open(task, folders[place])) as top:
                below = path.removeprefix(place).lstrip(b"/")
                # The thread closes its own descriptor, since it goes on if this request is cancelled.
                return await asyncio.to_thread(_run_and_close, user, work, os.dup(top), below)
        except OSError as error:
            raise SojournError(f"Cannot read {task.id}:{display_path(path)}: {error.strerror}.") from None

    async def _open(self, task: Task, folder: str) -> int:
        """Open one of the task's own folders. `folder` is its path in the folder of the running pod."""
        handle = task.handle
        if task.state.ended_at is None:
            if task.state.is_inactive:
                problem = f"{task.id} is checkpointed or queued, so no host has its files."
                raise SojournError(f"{problem} Try again once it runs.", ErrorKind.REFUSED)
            try:
                return os.open(handle.inner_folder / folder, _FOLDER)
            except OSError:
                raise SojournError(f"{task.id} is just ending or moving. Try again.", ErrorKind.UNANSWERED) from None
        for loss in (reason for reason in task.state.reasons if reason.code == ReasonCode.OWN_FILES_LOST):
            raise SojournError(f"{task.id} has no files to fetch. {loss.message}", ErrorKind.REFUSED)
        if not folder.startswith(keeper.OWN_MOUNT):
            return os.open((handle.left_folder if task.state.left_in else handle.folder) / folder, _FOLDER)
        async with self._mounting:
            if handle.name in self._mounts:
                mount, timer = self._mounts[handle.name]
                timer.cancel()
            else:
                mount = await asyncio.to_thread(reader.mount_left_image, handle.folder / keeper.OWN_IMAGE)
            loop = asyncio.get_running_loop()
            self._mounts[handle.name] = mount, loop.call_later(_IDLE_SECONDS, self._unmount, handle.name)
            return os.open(os.path.basename(folder), _FOLDER, dir_fd=mount)

    def _unmount(self, pod: str) -> None:
        def close(mount: int) -> None:
            os.close(mount)
            loop_numbers.remove_unused()

        asyncio.get_running_loop().run_in_executor(None, close, self._mounts.pop(pod)[0])


def _run_and_close(user: User, work: Callable[[int, bytes], T], top: int, path: bytes) -> T:
    with syscalls.closing_fd(top):
        return reader.as_user(user, partial(work, top, path))
