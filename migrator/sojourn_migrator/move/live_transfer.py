"""Gets a copy of a live task ready on another host."""

import asyncio
from itertools import chain
from math import inf

from sojourn.background import quietly, spawn
from sojourn.errors import SojournError
from sojourn.model import move_estimate
from sojourn.model.moves import MoveInfo, MoveMode, MoveOptions
from sojourn.model.reasons import ACCESS_CODES, Reason, ReasonCode
from sojourn.rpc.zmq_transport import Transport
from sojourn.text import format_duration
from sojourn_migrator import failpoints
from sojourn_migrator.dump import measure, patch_file_images
from sojourn_migrator.dump.dumper import Dumper
from sojourn_migrator.dump.file_copies import FileCopier
from sojourn_migrator.dump.precopy import PreCopy, watches
from sojourn_migrator.inspection.open_files import OpenResources
from sojourn_migrator.inspection.user_helper import DEPUTY_SECONDS, UserHelper
from sojourn_migrator.messages import keeper, migration
from sojourn_migrator.messages.files import SharingProbe
from sojourn_migrator.move.move_stats import MoveStats
from sojourn_migrator.move.transfer import ANSWER_SECONDS, Transfer
from sojourn_migrator.preflight import host_checks
from sojourn_migrator.preflight.file_checks import SourceFiles
from sojourn_migrator.preflight.shared_folders import SharedFolderProbe
from sojourn_migrator.refusal import Refusal, shown
from sojourn_migrator.stream.packer import Packer, mended
from sojourn_migrator.stream.pieces import Chunks
from sojourn_migrator.stream.throttle import COMPRESSED_BYTES_PER_SECOND
from sojourn_migrator.supplements import features
from sojourn_migrator.tasks.pod import Yard
from sojourn_migrator.tasks.task import Task


class LiveTransfer(Transfer):
    def __init__(
        self,
        info: MoveInfo,
        task: Task,
        yard: Yard,
        wire: Transport,
        experience: MoveStats,
        manner: MoveOptions,
        move_locks: bool,
    ) -> None:
        super().__init__(info, wire)
        self._task, self._yard, self._experience, self._manner = task, yard, experience, manner
        self._settings, self.curfew = yard.config.moves, yard.curfew
        self._budget_seconds = manner.max_freeze_seconds or self._settings.max_freeze or inf
        self._freezer = Dumper(task, info.source, yard.curfew, move_locks=move_locks)
        self._deputy = UserHelper(task.spec.user, info.source)
        prober = SharedFolderProbe(self._deputy, self._seek, experience.shared_devices[info.destination])
        self._files = SourceFiles(info.move, self._deputy, prober, self._compare)
        self._advance: PreCopy | None = None
        self._expected_seconds = 0.0  # of the freeze, just before it

    @property
    def frozen_at(self) -> float | None:
        return self._freezer.dumped.frozen_at if self._freezer.dumped else None

    def close(self) -> None:
        super().close()
        self._deputy.close()
        self._freezer.close()
        if self._advance:
            self._advance.close()

    def resumed(self, at: float) -> None:
        super().resumed(at)
        sends_little = self._expected_seconds < 2 * self._terms.base_freeze_seconds
        if self.frozen_at and sends_little:
            self._experience.froze(self._expected_seconds, at - self.frozen_at)

    async def check(self, check_only: bool) -> None:
        task = self._task
        await self._greet()
        found = await self._freezer.begin()
        found.obstacles += self._unmet(found.supplements)
        memory_bytes, disk_bytes = await self._freezer.sizes(found)
        offer = migration.Offer(
            move=self._info.move,
            spec=task.spec,
            epoch=self._info.epoch,
            moves=task.record.moves,
            source_host=host_checks.traits(self._yard),
            memory_bytes=memory_bytes,
            disk_bytes=disk_bytes,
            stream_key=self._stream_key,
            check_only=check_only or bool(found.obstacles),  # then nothing is built, and the rest is still listed
            checkpoints=task.record.checkpoints,
            rewind=task.record.rewind,
            names=self._yard.directory.names(task.spec.segment),
            lazy_pages=self._freezer.lazy_pages,
        )
        measuring = spawn(self._measure(found, memory_bytes))
        starting = spawn(quietly(self._deputy.start(), SojournError))  # a failure shows at its next use
        try:
            refusals = await self._offer(offer)
        finally:
            await starting
            await asyncio.wait([measuring])
        obstacles = [*refusals, *found.obstacles]
        if not refusals or (offer.check_only and not any(reason.code in ACCESS_CODES for reason in refusals)):
            obstacles += await self._while_alive(self._files.compare(found, frozen=False))
        if obstacles:
            raise Refusal(obstacles)
        self.notes = tuple(found.notes)
        await self._predict(measuring.result())
        self.mark("check")

    async def precopy(self) -> None:
        pod = self._task.pod
        if self._task.record.stray:
            building = asyncio.ensure_future(pod.build(self._task.spec, first=True))
            try:
                await asyncio.shield(building)
            finally:  # after an abort, a keeper that was still starting would be left behind
                await asyncio.wait([building])
        await self._freezer.prepare()
        await self._connect()
        self._packer = Packer(pod.inside, self._yard.criu)
        self._carriage = FileCopier(self._packer, self._deputy, self._task.spec.user)
        carried = self._carriage.pack(self._files.wanted)
        await self._send_more(chain(self._packer.ahead(), carried))
        self._advance = advance = PreCopy(self._task, self._freezer, self._packer, self._send_more, self._settings)
        if not (ahead := self.estimate is not None and self.estimate.mode is MoveMode.PRE_COPY):
            await advance.reserve(self.bytes_expected)
        self.mark("prepare")
        await failpoints.reach("prepared")
        if ahead:
            await advance.rounds(self._terms, self.mark)
            self._expected_seconds = advance.freeze_seconds + self._late_bytes / advance.terms.bytes_per_second
            self._keep_budget(self._expected_seconds, "Even after copying ahead, its")

    async def freeze(self) -> None:
        assert self._advance is not None
        found, self._baggage = await self._advance.dump()
        self.mark("stop", self.frozen_at)
        self.mark("dump")
        if unmet := self._unmet(features.of_images(self._baggage.supplements)):  # it may be new since the check
            raise Refusal(unmet)
        await failpoints.reach("dumped")
        self._outline, images = (
            found.expected_state(),
            patch_file_images.read(self._task.pod.inside / keeper.IMAGES),
        )
        sending = asyncio.ensure_future(self._send(self._advance.rest(found, audit=self._manner.audit), last=False))
        try:
            if obstacles := await self._while_alive(self._files.compare(found, frozen=True)):
                raise Refusal(obstacles)
            await self._while_alive(sending)
        finally:
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)
        await self._while_alive(self._send(self._last_chunks(found, images), last=True))
        self.mark("send the rest")

    async def commit(self) -> None:
        await self._task.pod.call(keeper.Commit())

    async def _measure(self, found: OpenResources, memory_bytes: int) -> measure.Measures:
        task = self._task
        inside, watched = None if task.record.stray else task.pod.inside, watches(task, self._settings)
        pids = list(found.host_pids.values())
        return await asyncio.to_thread(
            measure.measure, pids, inside, memory_bytes, hides=self._freezer.lazy_pages, watches=watched
        )

    async def _predict(self, measures: measure.Measures) -> None:
        destination, traits = self._info.destination, measures.traits
        if traits.ahead_bytes + traits.late_bytes > measure.SMALL_BYTES:
            await self._connect()
            assert self._sender is not None
            self._experience.timed(destination, await self._while_alive(asyncio.to_thread(self._sender.time_link)))
        rate = self._experience.bytes_per_second(destination)
        self._terms = move_estimate.MoveParameters(
            max(rate, min(rate / measures.packed, COMPRESSED_BYTES_PER_SECOND)),
            measures.freeze_seconds * self._experience.slowness,
            least_speed=1.0 if self._task.record.stray else self._settings.least_speed,
            budget_seconds=self._budget_seconds,
        )
        self.estimate = move_estimate.predict(traits, self._terms, self._manner.mode or self._settings.mode)
        self._expected_seconds, self._late_bytes = self.estimate.freeze_seconds, traits.late_bytes
        self._keep_budget(self._expected_seconds, "Its")

    def _keep_budget(self, seconds: float, subject: str) -> None:
        if seconds > self._budget_seconds:
            figures = f"about {format_duration(seconds)}, and the budget is {format_duration(self._budget_seconds)}"
            raise Refusal(
                [Reason(ReasonCode.MAX_FREEZE, f"{subject} freeze would take {figures}. Allow more with --max-freeze.")]
            )

    async def _send_more(self, chunks: Chunks) -> None:
        await self._while_alive(self._send(chunks, last=False))

    def _last_chunks(self, found: OpenResources, images: patch_file_images.Images) -> Chunks:
        """What the comparison of the frozen task's files has shown to be needed."""
        wanted = self._files.wanted
        yield from self._carriage.pack(wanted)
        copies = self._carriage.copies(wanted)
        if changed := wanted.keys() - copies.keys():
            raise SojournError(f"{shown(min(changed))} changed while it was being sent. Try again.")
        copies |= yield from self._carriage.pack_name_caches(found.name_caches)
        replacements = {path: (copy.path, copy.mode) for path, copy in copies.items()}
        yield from mended(patch_file_images.patch(images, self._yard.criu, replacements, self._baggage))

    async def _seek(self, signs: tuple[SharingProbe, ...]) -> tuple[bool, ...]:
        return await self._ask(migration.FindProbes(self._info.move, signs), DEPUTY_SECONDS + ANSWER_SECONDS)
