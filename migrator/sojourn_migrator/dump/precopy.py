"""Pre-copy: sends a running task's memory and files in rounds, and then the rest during the freeze.

The data goes to another host, or into a checkpoint. `move_estimate.next_speed` decides when the rounds stop.
"""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from itertools import chain, count

from msgspec.structs import replace

from sojourn.background import spawn
from sojourn.config.schema import MovesSection
from sojourn.model import move_estimate
from sojourn_migrator import failpoints
from sojourn_migrator.criu.image_checksums import ImageChecksums
from sojourn_migrator.dump import measure, patch_label_images, patch_tcp_images
from sojourn_migrator.dump.dumper import Dumper
from sojourn_migrator.inspection import open_files
from sojourn_migrator.inspection.open_files import OpenResources
from sojourn_migrator.linux import remote_syscalls, syscalls
from sojourn_migrator.linux.ranges import Ranges, split_aligned
from sojourn_migrator.memory import layout, remote_read, userfaultfd
from sojourn_migrator.memory.dirty_tracking import HashTracker, WriteProtectTracker
from sojourn_migrator.messages import keeper
from sojourn_migrator.own_folders.sender import ImageSender
from sojourn_migrator.stream.memory_sender import MemorySender
from sojourn_migrator.stream.packer import Packer
from sojourn_migrator.stream.pieces import Chunks, Reservation
from sojourn_migrator.stream.shared_memory_sender import SharedMemorySender
from sojourn_migrator.tasks.task import Task

Send = Callable[[Chunks], Awaitable[object]]
Announce = Callable[[dict[int, bytes]], Awaitable[None]]
_FILES_AGAIN_SECONDS = 0.3  # A round sends the files again only if the previous round took this long.
_MIN_BYTES = 8 << 20  # Less than this is not worth timing a round for, or preallocating.
_PREALLOCATION_BYTES = 256 << 20  # The most that the destination preallocates at a time.


def can_write_protect() -> bool:
    return remote_syscalls.SUPPORTED and userfaultfd.supports_write_protect() and bool(layout.supported_categories())


def precopies_unlinked_files(task: Task) -> bool:
    """Return whether unlinked files of /dev/shm are on the task's image, and so can be pre-copied into memfds."""
    return task.handle.has_own_image and not task.spec.gpus


def uses_write_protection(task: Task, settings: MovesSection) -> bool:
    """Return whether the task's writes are tracked by write protection. Otherwise they are found by hashes."""
    return settings.tracker == "auto" and can_write_protect() and task.handle.may_be_throttled and not task.status.holds


def _present(host_pid: int) -> Ranges:
    with suppress(OSError):
        if layout.can_use_lazy_pages(host_pid, _MIN_BYTES):
            return layout.present(host_pid, layout.areas(host_pid))
    return Ranges()


class PreCopy:
    """Sends one task's memory and files, before and during its freeze, through the function `send`."""

    def __init__(self, task: Task, dumper: Dumper, packer: Packer, send: Send, settings: MovesSection) -> None:
        self._task, self._dumper, self._packer, self._send, self._settings = task, dumper, packer, send, settings
        self._memory, self._speed, self._sent_bytes = MemorySender(), 1.0, 0
        self._shared = SharedMemorySender(with_files=precopies_unlinked_files(task))
        # Shared memory is pre-copied only if this is set. It tells the destination the names of new objects.
        self.announce_shared: Announce | None = None
        self._lazy_areas: dict[int, Ranges] = {}
        self._image = ImageSender(task.handle.inner_folder) if task.handle.has_own_image else None
        self.parameters = move_estimate.MoveParameters()

    @property
    def hashed_bytes(self) -> int:
        """The size of the memory and files whose changes are found by hashes."""
        shared_bytes = round(measure.SHARED_HASH_COST * self._shared.size_bytes)
        return self._memory.hashed_bytes + shared_bytes + (self._image.hashed_bytes if self._image else 0)

    @property
    def _dirty_bytes(self) -> int:
        return self._memory.dirty_bytes + self._shared.dirty_bytes

    @property
    def freeze_seconds(self) -> float:
        """The expected length of a freeze that began now."""
        return move_estimate.freeze_seconds(self.parameters, self._dirty_bytes, self.hashed_bytes)

    async def send_own_folders(self) -> None:
        """Send the image of the task's own folders while the task runs, whether or not there will be rounds."""
        if self._image:
            await self._send(self._image.round())

    async def run_rounds(self, parameters: move_estimate.MoveParameters, on_round: Callable[[str], None]) -> None:
        """Send rounds until it is time to freeze, and throttle the task if needed. `on_round` gets each one's name."""
        self.parameters, seconds = parameters, _FILES_AGAIN_SECONDS
        await self._scan()
        for number in count(1):
            due_bytes, seconds = await self._round(files=seconds >= _FILES_AGAIN_SECONDS)
            await self._scan()
            on_round(f"round {number}" + (f" at {self._speed:.0%} speed" if self._speed < 1 else ""))
            speed = move_estimate.next_speed(self.parameters, number, due_bytes, self._dirty_bytes, self._speed)
            if speed is None:
                return
            if speed != self._speed:
                self._speed = speed
                await self._task.handle.call(keeper.Throttle(speed))

    async def preallocate(self, max_bytes: int) -> None:
        """Without pre-copy rounds, have the destination allocate the task's memory before the freeze."""
        for pid, host_pid in self._host_pids().items() if self._dumper.lazy_pages else ():
            present = await asyncio.to_thread(_present, host_pid)
            for batch in remote_read.batches(split_aligned(present, _PREALLOCATION_BYTES), _PREALLOCATION_BYTES):
                if (max_bytes := max_bytes - sum(end - start for start, end in batch)) >= 0:
                    pieces = tuple(Reservation(pid, start, end - start) for start, end in batch)
                    await self._send(iter([(pieces, memoryview(b""))]))

    async def catch_up(self) -> None:
        """Send one more round, because the task has run on since the last one."""
        await self._scan()
        await self._round(files=True)
        await self._scan()

    async def dump(self, on_stop: Callable[[], None] = lambda: None) -> tuple[OpenResources, keeper.RuntimeState]:
        """Dump the task, and send its changed pages meanwhile. That leaves only the pages that CRIU itself touches."""

        async def meanwhile() -> None:
            await self._task.handle.call(keeper.AwaitStop(), keeper.CRIU_SECONDS)
            on_stop()
            if self._memory.pids:
                lazy_areas = self._read_lazy_areas()
                await self._send(self._memory.changes_while_stopped(lazy_areas, self._host_pids(), last=False))
            if self._shared:
                await self._send(self._shared_changes())
            if self._image:
                await asyncio.to_thread(self._image.write_back)

        def begin_try() -> Awaitable[None]:
            self._shared.hide_from_criu(self._task.handle.inner_folder / keeper.IMAGES)
            return meanwhile()

        resources, runtime = await self._dumper.dump(self._memory.pids, begin_try)
        if self._image:  # This also writes back what CRIU has changed.
            await self._task.handle.call(keeper.CheckOwnFolders(), keeper.CRIU_SECONDS)
        self._checksums = await asyncio.to_thread(self._patch_images)
        self._lazy_areas = self._read_lazy_areas()
        return resources, runtime

    def remaining_chunks(self, resources: OpenResources, *, audit: bool) -> Chunks:
        """Yield all that is left to send after the dump, and then verify that CRIU's images have not changed."""
        yield from self._memory.changes_while_stopped(self._lazy_areas, resources.host_pids, last=True)
        if self._shared.may_hold_code(resources.host_pids.values()):
            yield from self._shared_changes()
        yield from self._shared.changes()  # This frees the objects that the task has dropped since the last round.
        if audit := audit or self._settings.audit:
            yield from self._shared.audit()
            yield from self._memory.audit(self._lazy_areas, resources.host_pids)
        if self._image:
            yield from self._image.last_round(audit=audit)
        try:
            chunks = self._packer.after_dump(resources.host_pids, self._lazy_areas)
            yield from failpoints.after_first_item("sending", chunks)
        except Exception:
            self._checksums.check()  # A changed image may well be the cause, and is then the error to report.
            raise
        self._checksums.check()

    def close(self) -> None:
        if self._image:
            spawn(asyncio.to_thread(self._image.close))
        spawn(asyncio.to_thread(self._memory.close))
        spawn(asyncio.to_thread(self._shared.close))

    def _shared_changes(self) -> Chunks:
        self._shared.scan()
        yield from self._shared.changes()

    async def _round(self, *, files: bool) -> tuple[int, float]:
        """Send one round, and return how many bytes of memory were dirty before it, and how long it took."""
        began, due_bytes, self._sent_bytes = time.monotonic(), self._dirty_bytes, 0
        file_chunks = self._image.round() if files and self._image else iter(())
        memory_chunks = failpoints.after_first_item("copying", chain(self._memory.changes(), self._shared.changes()))
        await self._send(self._counted(chain(file_chunks, memory_chunks)))
        seconds = time.monotonic() - began
        if (sent_bytes := max(self._sent_bytes, due_bytes)) >= _MIN_BYTES:
            self.parameters = replace(self.parameters, bytes_per_second=sent_bytes / seconds)
        return due_bytes, seconds

    def _counted(self, chunks: Chunks) -> Chunks:
        for chunk in chunks:
            self._sent_bytes += len(chunk[1])
            yield chunk

    async def _scan(self) -> None:
        """Find the dirty pages, after starting to track any new processes and memory areas."""
        handle, memory = self._task.handle, self._memory
        if self.announce_shared and (new := await asyncio.to_thread(self._shared.track, handle.processes())):
            await self.announce_shared(new)
        if self._shared:  # This is the slowest scan, so it comes first.
            await asyncio.to_thread(self._shared.scan)
        if self._dumper.lazy_pages:
            await asyncio.to_thread(memory.drop_exited_or_execed)
            await self._track_new_processes()
        if await asyncio.to_thread(memory.has_unregistered_areas):
            await handle.call(keeper.Throttle(0.0))
            await asyncio.to_thread(memory.register_new_areas)
            await handle.call(keeper.Throttle(self._speed))
        await asyncio.to_thread(memory.scan)

    async def _track_new_processes(self) -> None:
        handle, known, pids = self._task.handle, self._memory.pids, self._host_pids().items()
        if not (new := {pid: host for pid, host in pids if pid not in known and layout.can_use_lazy_pages(host)}):
            return
        protect = uses_write_protection(self._task, self._settings)
        fds = await handle.call(keeper.CreateUserfaultfds(tuple(new)), 60.0) if protect else {}
        for pid, host_pid in new.items():
            tracker = None
            if pid in fds:
                with suppress(OSError), syscalls.borrowed_fd(handle.keeper_pid, fds[pid]) as fd:
                    tracker = WriteProtectTracker(host_pid, fd)
            await asyncio.to_thread(self._memory.track, pid, tracker or HashTracker(host_pid))
        await handle.call(keeper.CreateUserfaultfds())  # This makes the keeper close its descriptors.
        await handle.call(keeper.Throttle(self._speed))

    def _host_pids(self) -> Mapping[int, int]:
        return open_files.pids_of(self._task.handle.processes(), self._task.handle.isolation)

    def _patch_images(self) -> ImageChecksums:
        images = self._task.handle.inner_folder / keeper.IMAGES
        patch_tcp_images.patch(images, self._packer.criu)
        patch_label_images.patch(images, self._packer.criu)
        return ImageChecksums.of(images)

    def _read_lazy_areas(self) -> dict[int, Ranges]:
        """Return the memory areas of each process that CRIU skips, because they travel as lazy pages."""
        images, prefix = self._task.handle.inner_folder / keeper.IMAGES, keeper.LAZY_AREAS_PREFIX
        names = (name for name in os.listdir(images) if name.startswith(prefix))
        return {int(name.removeprefix(prefix)): Ranges.load((images / name).read_bytes()) for name in names}
