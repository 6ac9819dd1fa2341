"""On a home, writes to disk what a task has written there directly, when the task leaves.

The task outlives a crash of its home from then on, and no client could repeat those writes. A sync can take long on a
busy disk, so the freeze does not wait for it. A sync that is unfinished at the handover is journalled instead, and the
task is held if the home then crashes.
"""

import asyncio
from contextlib import suppress
from pathlib import Path

from sojourn.background import spawn
from sojourn.model.record import Record, User
from sojourn.model.tasks import TaskSpec, innermost_folder
from sojourn_migrator import failpoints
from sojourn_migrator.linux import mount_table, syscalls
from sojourn_migrator.messages.file_view import FileView
from sojourn_migrator.storage.journal import Journal, JournalEntry


class UnsyncedDeparture(Record, frozen=True):
    """A task has left its home before its writes were on the disk."""

    task: str
    user: User
    epoch: int
    boot_id: str
    points: tuple[bytes, ...]  # the mounts that are being synced


class DirectWriteSync:
    """One sync, which begins once the task is frozen."""

    def __init__(self, spec: TaskSpec, epoch: int, destination: FileView) -> None:
        mounts = mount_table.read()
        served = {
            innermost_folder(path, mounts) for path in (*mounts, *destination.folders) if destination.serves(path)
        }
        local = (path for path, mount in mounts.items() if mount_table.is_local(mount.file_system))
        points = tuple(path for path in local if path == b"/" or path in served)
        self.departure = UnsyncedDeparture(spec.task, spec.user, epoch, _boot_id(), points)
        self.syncing = spawn(_sync(points))


class DirectWrites:
    """Keeps the journal of unfinished syncs. `interrupted` has those that a crash of this host has cut short."""

    def __init__(self, journal: Journal[UnsyncedDeparture]) -> None:
        self._journal = journal
        self.interrupted: dict[UnsyncedDeparture, JournalEntry[UnsyncedDeparture]] = {}
        for entry, departure in journal.recover():
            if departure.boot_id == _boot_id():
                spawn(_drop_after(spawn(_sync(departure.points)), entry))
            else:
                self.interrupted[departure] = entry

    async def before_handover(self, move: str, sync: DirectWriteSync) -> None:
        if not sync.syncing.done():
            await (entry := self._journal.entry(move)).write(sync.departure)
            spawn(_drop_after(sync.syncing, entry))


async def _sync(points: tuple[bytes, ...]) -> None:
    await failpoints.reach("syncing-home")
    for point in points:
        with suppress(OSError):
            await asyncio.to_thread(syscalls.sync_file_system_of, point)


async def _drop_after(syncing: asyncio.Task[None], entry: JournalEntry[UnsyncedDeparture]) -> None:
    await syncing
    await entry.drop()


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
