"""Copies a task's memory and files ahead in rounds, and then what is left: to another host, or into a checkpoint."""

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
from sojourn_migrator.dump import patch_tcp_images
from sojourn_migrator.dump.dumper import Dumper
from sojourn_migrator.inspection import open_files
from sojourn_migrator.inspection.open_files import OpenResources
from sojourn_migrator.linux import remote_syscalls, syscalls
from sojourn_migrator.linux.ranges import Ranges, split_aligned
from sojourn_migrator.memory import layout, remote_read, userfaultfd
from sojourn_migrator.memory.dirty_tracking import HashTracker, WriteProtectTracker
from sojourn_migrator.messages import keeper
from sojourn_migrator.stream.memory_sender import MemorySender
from sojourn_migrator.stream.packer import Packer
from sojourn_migrator.stream.pieces import Chunks, Reservation
from sojourn_migrator.tasks.task import Task

Send = Callable[[Chunks], Awaitable[object]]
_FILES_AGAIN_SECONDS = 0.3  # after a round this long
_TIMED_BYTES, _RESERVED_BYTES = 8 << 20, 256 << 20


def can_protect() -> bool:
    return remote_syscalls.SUPPORTED and userfaultfd.supports_write_protect() and bool(layout.supported_categories())


def watches(task: Task, settings: MovesSection) -> bool:
    """Otherwise changes are found by hashes."""
    return settings.tracker == "auto" and can_protect() and task.handle.may_be_paced and not task.status.holds


def _present(host_pid: int) -> Ranges:
    with suppress(OSError):
        if layout.can_use_lazy_pages(host_pid, _TIMED_BYTES):
            return layout.present(host_pid, layout.areas(host_pid))
    return Ranges()


class PreCopy:
    def __init__(self, task: Task, dumper: Dumper, packer: Packer, send: Send, settings: MovesSection) -> None:
        self._task, self._dumper, self._packer, self._send, self._settings = task, dumper, packer, send, settings
        self._mirror, self._speed, self._passed_bytes = MemorySender(), 1.0, 0
        self._hidden: dict[int, Ranges] = {}
        self.terms = move_estimate.MoveParameters()

    @property
    def freeze_seconds(self) -> float:
        """If it came now."""
        hashed_bytes = self._mirror.hashed_bytes + self._packer.file_precopy.dirty_bytes
        return move_estimate.freeze_seconds(self.terms, self._mirror.dirty_bytes, hashed_bytes)

    async def rounds(self, terms: move_estimate.MoveParameters, done: Callable[[str], None]) -> None:
        self.terms, seconds = terms, _FILES_AGAIN_SECONDS
        await self._look()
        for number in count(1):
            owed_bytes, seconds = await self._round(files=seconds >= _FILES_AGAIN_SECONDS)
            await self._look()
            done(f"round {number}" + (f" at {self._speed:.0%} speed" if self._speed < 1 else ""))
            speed = move_estimate.next_speed(self.terms, number, owed_bytes, self._mirror.dirty_bytes, self._speed)
            if speed is None:
                return
            if speed != self._speed:
                self._speed = speed
                await self._task.handle.call(keeper.Throttle(speed))

    async def reserve(self, most_bytes: int) -> None:
        """Instead of any round."""
        for pid, host_pid in self._host_pids().items() if self._dumper.lazy_pages else ():
            for batch in remote_read.batches(
                split_aligned(await asyncio.to_thread(_present, host_pid), _RESERVED_BYTES), _RESERVED_BYTES
            ):
                if (most_bytes := most_bytes - sum(end - start for start, end in batch)) >= 0:
                    pieces = tuple(Reservation(pid, start, end - start) for start, end in batch)
                    await self._send(iter([(pieces, memoryview(b""))]))

    async def catch_up(self) -> None:
        """After a wait."""
        await self._look()
        await self._round(files=True)

    async def dump(self) -> tuple[OpenResources, keeper.RuntimeState]:
        """What has changed is sent while CRIU works, and `rest` then has only what CRIU itself has touched."""

        async def meanwhile() -> None:
            await self._task.handle.call(keeper.AwaitStop(), keeper.CRIU_SECONDS)
            if self._mirror.pids:
                await self._send(self._mirror.changes_while_stopped(self._read_hidden(), self._host_pids(), last=False))

        found, runtime = await self._dumper.dump(self._mirror.pids, meanwhile)
        self._ledger = await asyncio.to_thread(self._settle_images)
        self._hidden = self._read_hidden()
        return found, runtime

    def rest(self, found: OpenResources, *, audit: bool) -> Chunks:
        """Its end vouches for every image that has been read since the dump."""
        yield from self._mirror.changes_while_stopped(self._hidden, found.host_pids, last=True)
        if audit or self._settings.audit:
            self._packer.file_precopy.mark_all_dirty()
            yield from self._mirror.audit(self._hidden, found.host_pids)
        try:
            yield from failpoints.after_first_item("sending", self._packer.after_dump(found.host_pids, self._hidden))
        except Exception:
            self._ledger.check()  # which may well be the cause
            raise
        self._ledger.check()

    def close(self) -> None:
        self._packer.file_precopy.close()
        spawn(asyncio.to_thread(self._mirror.close))

    async def _round(self, *, files: bool) -> tuple[int, float]:
        began, owed_bytes, self._passed_bytes = time.monotonic(), self._mirror.dirty_bytes, 0
        stashed = self._packer.file_precopy.round(self._task.handle.processes) if files else iter(())
        await self._send(self._counted(chain(stashed, failpoints.after_first_item("copying", self._mirror.changes()))))
        seconds = time.monotonic() - began
        if (passed_bytes := max(self._passed_bytes, owed_bytes)) >= _TIMED_BYTES:
            self.terms = replace(self.terms, bytes_per_second=passed_bytes / seconds)
        return owed_bytes, seconds

    def _counted(self, chunks: Chunks) -> Chunks:
        for chunk in chunks:
            self._passed_bytes += len(chunk[1])
            yield chunk

    async def _look(self) -> None:
        pod, mirror = self._task.handle, self._mirror
        if self._dumper.lazy_pages:
            await asyncio.to_thread(mirror.drop_exited_or_execed)
            await self._follow_new()
        if await asyncio.to_thread(mirror.has_unregistered_areas):
            await pod.call(keeper.Throttle(0.0))
            await asyncio.to_thread(mirror.register_new_areas)
            await pod.call(keeper.Throttle(self._speed))
        await asyncio.to_thread(mirror.scan)

    async def _follow_new(self) -> None:
        pod, known = self._task.handle, self._mirror.pids
        new = {
            pid: host for pid, host in self._host_pids().items() if pid not in known and layout.can_use_lazy_pages(host)
        }
        if not new:
            return
        fds = await pod.call(keeper.CreateUserfaultfds(tuple(new)), 60.0) if watches(self._task, self._settings) else {}
        for pid, host_pid in new.items():
            tracker = None
            if pid in fds:
                with suppress(OSError), syscalls.borrowed_fd(pod.keeper_pid, fds[pid]) as fd:
                    tracker = WriteProtectTracker(host_pid, fd)
            await asyncio.to_thread(self._mirror.track, pid, tracker or HashTracker(host_pid))
        await pod.call(keeper.CreateUserfaultfds())
        await pod.call(keeper.Throttle(self._speed))

    def _host_pids(self) -> Mapping[int, int]:
        return open_files.pids_of(self._task.handle.processes(), self._task.handle.isolation)

    def _settle_images(self) -> ImageChecksums:
        images = self._task.handle.inside / keeper.IMAGES
        patch_tcp_images.patch(images, self._packer.criu)
        return ImageChecksums.of(images)

    def _read_hidden(self) -> dict[int, Ranges]:
        images = self._task.handle.inside / keeper.IMAGES
        names = (name for name in os.listdir(images) if name.startswith(keeper.LAZY_AREAS_PREFIX))
        return {
            int(name.removeprefix(keeper.LAZY_AREAS_PREFIX)): Ranges.load((images / name).read_bytes())
            for name in names
        }
