"""Watches the images of all pods on this host: shares the disk's room among them, and notices a failed write."""

import asyncio
from contextlib import suppress
from itertools import count

from sojourn.background import best_effort, spawn
from sojourn.errors import SojournError
from sojourn.text import GIB
from sojourn_migrator.messages import keeper
from sojourn_migrator.own_folders import quota
from sojourn_migrator.tasks.manager import TaskManager
from sojourn_migrator.tasks.task import Task

_PERIOD_SECONDS, _TIGHT_PERIOD_SECONDS = 1.0, 0.1
_RESTING_ROUNDS = 30  # A resting task's image is checked this seldom, for a write that has failed late.
_LITTLE_ROOM_BYTES = GIB  # With less, new data is written back at once. That slows a task which rewrites large files.


class OwnFolderGuard:
    """Keeps every image's allowance up to date. While the migrator is down, each keeps the one that it has."""

    def __init__(self, tasks: TaskManager) -> None:
        self._tasks = tasks
        self._images = dict[Task, quota.MountedImage]()
        self._writing_back: asyncio.Task[None] | None = None

    async def run(self) -> None:
        for number in count():
            images, is_urgent = self._mounted_images(), False
            for task, one in images.items():
                one.is_resting = task.is_resting and one.is_settled and number % _RESTING_ROUNDS > 0
            awake = {task: one for task, one in images.items() if not one.is_resting}
            if images:
                environment, mounted = self._tasks.environment, list(images.values())
                limit_bytes = environment.config.files.size_limit
                share_bytes = await asyncio.to_thread(quota.share_room, mounted, environment.folder, limit_bytes)
                is_urgent = any(one.is_growing and one.used_bytes + share_bytes < limit_bytes for one in mounted)
                if awake and (self._writing_back is None or self._writing_back.done()):
                    self._writing_back = spawn(asyncio.to_thread(_claim_room, list(awake.values()), share_bytes))
            for task, one in awake.items():
                if one.has_logged_problems():
                    spawn(best_effort(task.handle.call(keeper.CheckOwnFolders(), keeper.CRIU_SECONDS), SojournError))
            await asyncio.sleep(_TIGHT_PERIOD_SECONDS if is_urgent else _PERIOD_SECONDS)

    def _mounted_images(self) -> dict[Task, quota.MountedImage]:
        running = (task for task in self._tasks.unended.values() if task.is_resting or task.handle.has_keeper)
        earlier, self._images = self._images, {}
        for task in running:
            if one := earlier.get(task):
                self._images[task] = one
            elif not task.is_resting:
                with suppress(OSError):  # The pod has no image, or has just ended.
                    self._images[task] = quota.MountedImage(task.handle.inner_folder)
        return self._images


def _claim_room(images: list[quota.MountedImage], share_bytes: int) -> None:
    for one in images:
        with suppress(OSError):
            one.allocate_journal()
        with suppress(OSError):
            if share_bytes < _LITTLE_ROOM_BYTES:
                one.write_back()
