"""Runs the steps of the supplements during a dump, a rollback and a restore."""

import logging
import os
from pathlib import Path
from typing import Any, Literal

import msgspec

from sojourn.errors import SojournError, explain
from sojourn_migrator import supplements
from sojourn_migrator.inspection.isolation import Isolation
from sojourn_migrator.keeper.freezer import Holds
from sojourn_migrator.keeper.kept_task import KeptTask
from sojourn_migrator.linux import process_info
from sojourn_migrator.linux.remote_syscalls import Tracer
from sojourn_migrator.messages.keeper import IMAGES
from sojourn_migrator.native import programs
from sojourn_migrator.supplements.base import StoppedTask, Supplement

log = logging.getLogger(__name__)
# Creating a decoder takes longer than most supplements do, so the decoders are created before any freeze.
_DECODERS = {supplement: msgspec.msgpack.Decoder(supplement.saved_as) for supplement in supplements.ALL}


def stopped_task(kept: KeptTask, root: int, tracer: Tracer, isolation: Isolation) -> StoppedTask:
    """Describe the stopped process tree under `root` for the supplements."""
    config, images = kept.config, Path(IMAGES)
    # When a plain process is restored, CRIU is a child of the shepherd too, and has the lowest PIDs.
    tree = (pid for pid in process_info.tree(root) if pid >= isolation.lowest_pid)
    living = [pid for pid in tree if process_info.stat_fields(pid)[:1] != ["Z"]]
    return StoppedTask(
        living, config.spec, root, isolation, tracer, kept.children, config.criu, images, config.network_fd
    )


def _image_name(name: str) -> str:
    return f"sojourn-{name}.img"


def _image(name: str) -> Path:
    return Path(IMAGES, _image_name(name))


class SavedSupplements:
    """Collects the state that the supplements have saved in one dump, to write it to images or to roll it back."""

    def __init__(self, task: StoppedTask) -> None:
        self._task = task
        self.external, self.watched_paths = task.external, task.watched_paths
        self._states: dict[Supplement[Any], object] = {}

    async def add(self, supplement: Supplement[Any]) -> None:
        if (state := await supplement.save(self._task)) is not None:
            self._states[supplement] = state

    def write(self) -> tuple[str, ...]:
        """Patch CRIU's images and write the supplements' own. Return the names of those that a restore needs."""
        for supplement, state in self._states.items():
            supplement.patch(self._task, state)
            _image(supplement.name).write_bytes(msgspec.msgpack.encode(state))
        return tuple(supplement.name for supplement, state in self._states.items() if supplement.is_needed(state))

    async def roll_back_without_criu(self, holds: Holds) -> None:
        """Roll back after CRIU was killed with the task frozen, so that the task has not run since the dump."""
        if self._states:
            try:
                async with programs.seized(self._task.children, self._task.pids) as self._task.tracer:
                    with holds.thawed():
                        await self.roll_back()
            except ProcessLookupError:
                log.exception("The task could not be stopped for its rollback.")

    async def roll_back_late(self) -> None:
        """Roll back what still can be, after CRIU was killed before the freeze and the task has run on."""
        self._states = {supplement: state for supplement, state in self._states.items() if supplement.rolls_back_late}
        await self.roll_back()

    async def roll_back(self) -> None:
        while self._states:
            supplement, state = self._states.popitem()
            try:
                await supplement.roll_back(self._task, state)
            except Exception:  # The task must continue, with all the other state that can be put back.
                log.exception("The rollback of the task's state (%s) failed.", supplement.name)


async def restore(
    task: StoppedTask,
    names: tuple[str, ...],
    step: Literal["before_restore", "after_namespaces", "restore"] = "restore",
) -> None:
    """Run one step of the restore for each supplement that has an image, in the reverse order of saving."""
    present = set(os.listdir(IMAGES))
    for supplement in reversed(supplements.ALL):
        takes_part = getattr(type(supplement), step) is not getattr(Supplement, step)
        if takes_part and (supplement.name in names or _image_name(supplement.name) in present):
            try:
                state = _DECODERS[supplement].decode(_image(supplement.name).read_bytes())
                await getattr(supplement, step)(task, state)
            except (OSError, msgspec.DecodeError) as error:
                problem = f"The task's state ({supplement.name}) was not restored"
                raise SojournError(f"{problem}: {explain(error)}.") from None
