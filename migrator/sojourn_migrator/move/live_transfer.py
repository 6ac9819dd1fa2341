"""The source's work on a running task, up to the handover: the check, pre-copy and the freeze, in that order."""

import asyncio
import time
from itertools import chain
from math import inf

from sojourn.background import best_effort, spawn
from sojourn.errors import SojournError
from sojourn.model import move_estimate
from sojourn.model.moves import MoveInfo, MoveMode, MoveOptions
from sojourn.model.reasons import ACCESS_CODES, Reason, ReasonCode
from sojourn.text import format_duration
from sojourn_migrator import failpoints
from sojourn_migrator.dump import freeze_budget, measure, patch_file_images
from sojourn_migrator.dump.dumper import Dumper
from sojourn_migrator.dump.file_copies import FileCopier
from sojourn_migrator.dump.precopy import PreCopy, precopies_unlinked_files, uses_write_protection
from sojourn_migrator.home.direct_writes import DirectWriteSync
from sojourn_migrator.inspection.open_files import OpenResources
from sojourn_migrator.inspection.user_helper import HELPER_TIMEOUT_SECONDS, UserHelper
from sojourn_migrator.memory import shared_objects
from sojourn_migrator.messages import keeper, migration
from sojourn_migrator.messages.files import SharingProbe
from sojourn_migrator.move.context import MoveContext
from sojourn_migrator.move.move_stats import MoveStats
from sojourn_migrator.move.transfer import ANSWER_SECONDS, Transfer
from sojourn_migrator.own_folders import image
from sojourn_migrator.preflight.file_checks import SourceFiles
from sojourn_migrator.preflight.shared_folders import SharedFolderProbe
from sojourn_migrator.refusal import Refusal, display_path
from sojourn_migrator.stream.packer import Packer, patched_images
from sojourn_migrator.stream.pieces import Chunks
from sojourn_migrator.stream.rate_control import COMPRESSED_BYTES_PER_SECOND
from sojourn_migrator.supplements import features
from sojourn_migrator.supplements.ipc import SHARED_MEMORY
from sojourn_migrator.tasks.task import Task

_STALE_SECONDS = 0.05  # After this long, the last round is no longer recent.


class LiveTransfer(Transfer):
    """Checks, pre-copies and dumps a running task, and sends it to the destination."""

    def __init__(
        self, info: MoveInfo, task: Task, context: MoveContext, stats: MoveStats, options: MoveOptions, move_locks: bool
    ) -> None:
        super().__init__(info, context.transport, context.vacate_deadline)
        environment, self._host_properties = context.tasks.environment, context.checks.properties
        self._task, self._environment, self._stats, self._options = task, environment, stats, options
        self._settings, self._heartbeat = environment.config.moves, context.heartbeat
        self._dumper = Dumper(task, info.source, context.vacate_deadline, move_locks=move_locks)
        self._dumper.budget.seconds = options.max_freeze_seconds or self._settings.max_freeze or inf
        self._budget_seconds = min(self._dumper.budget.seconds, options.max_estimate_seconds or inf)
        self._helper = UserHelper(task.spec.user, info.source)
        probe = SharedFolderProbe(self._helper, self._find_probes, stats.shared_devices[info.destination])
        self._files = SourceFiles(info.move, self._helper, probe, self._compare_files)
        self._precopy: PreCopy | None = None
        self._direct_writes = context.direct_writes
        self._home_sync: DirectWriteSync | None = None
        self._expected_seconds = 0.0  # The latest prediction of the freeze.

    @property
    def frozen_at(self) -> float | None:
        return self._dumper.dumped.frozen_at if self._dumper.dumped else None

    def close(self) -> None:
        super().close()
        self._files.close()
        self._helper.close()
        self._dumper.close()
        if self._precopy:
            self._precopy.close()

    def resumed(self, at: float) -> None:
        super().resumed(at)
        sends_little = self._expected_seconds < 2 * self._parameters.base_freeze_seconds
        if self.frozen_at and sends_little:  # Only then does the freeze show the host's speed, and not the link's.
            self._stats.record_freeze(self._expected_seconds, at - self.frozen_at)

    async def check(self, check_only: bool) -> None:
        task = self._task
        await self._fetch_capabilities()
        await self._fetch_destination_view()
        resources = await self._dumper.begin()
        resources.obstacles += self._missing_features(resources.supplements)
        # A plain process gets an empty image on a destination that knows images, and plain folders on an older one.
        own_image = image.empty(self._environment.config.files.size_limit) if task.state.plain_process else None
        own_image = own_image or self._dumper.own_image()
        resources.obstacles += self._missing_features(features.needed_for(own_image))
        memory_bytes, disk_bytes = await self._dumper.sizes(resources)
        # Pre-copy keeps an object allocated for a moment after the task has freed it, which could exceed a limit.
        both_features = self._capabilities.features & await task.handle.features()
        self._precopies_shared = SHARED_MEMORY.name in both_features and not task.spec.memory_limit_bytes
        shared = await asyncio.to_thread(self._find_shared_objects, resources) if self._precopies_shared else {}
        for number, size in shared_objects.large_sizes(shared).items():
            if number >= shared_objects.UNLINKED:  # On the destination, such a file will be memory.
                memory_bytes += size
                resources.deleted_bytes.pop(number - shared_objects.UNLINKED, None)
        offer = migration.Offer(
            move=self._info.move,
            spec=task.spec.with_default_submit_host(self._info.source),
            epoch=self._info.epoch,
            moves=task.state.moves,
            source_host=self._host_properties,
            memory_bytes=memory_bytes,
            disk_bytes=disk_bytes,
            stream_key=self._stream_key,
            check_only=check_only or bool(resources.obstacles),  # The destination still lists its own obstacles.
            checkpoints=task.state.checkpoints,
            rewind=task.state.rewind,
            names=self._environment.hosts_files.names(task.spec.segment),
            lazy_pages=self._dumper.lazy_pages,
            own_image=own_image,
            undo_mark=task.state.undo_mark,
            lost_cpu_seconds=task.state.lost_cpu_seconds,
            figures=task.state.figures,
        )
        measuring = spawn(self._measure(resources, memory_bytes, shared))
        # A failure to start the helper shows at its next use.
        starting = spawn(best_effort(self._dumper.start_helper(self._helper), SojournError))
        try:
            refusals = await self._offer(offer)
        finally:
            await starting
            await asyncio.wait([measuring])
        obstacles = [*refusals, *resources.obstacles]
        if not refusals or (offer.check_only and not any(reason.code in ACCESS_CODES for reason in refusals)):
            obstacles += await self._while_active(self._files.compare(resources, frozen=False))
        if obstacles := obstacles or await self._check_traceable():
            raise Refusal(obstacles)
        self.notes, self._checked = tuple(resources.notes), resources
        await self._predict(measuring.result())
        self.end_phase("check")

    async def _fetch_destination_view(self) -> None:
        spec, here = self._task.spec, self._task.handle.view
        if missing := self._missing_features(features.needed_for_spec(spec)):
            raise Refusal(missing)
        if here:
            self._dumper.destination_view = there = await self._call(migration.FindView(spec), 4 * ANSWER_SECONDS)
            self._files.views = here, there

    async def _check_traceable(self) -> list[Reason]:
        """Refuse a move after which the balancer could give the task up while it runs."""
        asking = self._call(migration.IsMoveTraceable(self._heartbeat.contact), 2 * ANSWER_SECONDS)
        if await features.query(asking, False) or await self._heartbeat.deliver():
            return []
        problem = f"Neither {self._info.source} nor {self._info.destination} can tell the balancer of this move."
        risk = f"If {self._info.source} were then forgotten, the task could count as lost while it runs."
        return [Reason(ReasonCode.UNREPORTED, f"{problem} {risk} Try again once the balancer answers.")]

    async def precopy(self) -> None:
        await self._task.handle.ensure_keeper(self._task.spec)
        if self._task.handle.has_own_image:
            self._dumper.keeps_own_device = await self._call(migration.KeepsOwnDevice(self._info.move), ANSWER_SECONDS)
        await self._dumper.prepare()
        await self._connect()
        self._packer = Packer(self._task.handle.inner_folder, self._environment.criu)
        self._copier = FileCopier(self._packer, self._helper, self._task.spec.user)
        await self._send_more(chain(self._packer.before_freeze(), self._copier.pack(self._files.to_copy)))
        self._precopy = precopy = PreCopy(self._task, self._dumper, self._packer, self._send_more, self._settings)
        precopy.announce_shared = self._announce_shared if self._precopies_shared else None
        await self._while_active(self._files.flush_ahead(self._checked))
        await precopy.send_own_folders()
        if not (in_rounds := self.estimate is not None and self.estimate.mode is MoveMode.PRE_COPY):
            await precopy.preallocate(self.bytes_expected)
        self.end_phase("prepare")
        await failpoints.reach("prepared")
        if in_rounds:
            await precopy.run_rounds(self._parameters, self.end_phase)
            await self._flush_again(precopy)
            freeze_only_seconds = self._freeze_only_bytes / precopy.parameters.bytes_per_second
            self._expected_seconds = precopy.freeze_seconds + freeze_only_seconds
            self._check_budget("Even after pre-copy, its")

    async def freeze(self) -> None:
        assert self._precopy is not None
        resources, self._runtime = await self._precopy.dump(lambda: self._files.compare_early(self._checked))
        self.end_phase("stop", self.frozen_at)
        self.end_phase("dump")
        # The task may have gained state since the check.
        if missing := self._missing_features(features.needed_by(self._runtime.supplements)):
            raise Refusal(missing)
        await failpoints.reach("dumped")
        self._expected_state = resources.expected_state()
        images = patch_file_images.read(self._task.handle.inner_folder / keeper.IMAGES)
        chunks = self._precopy.remaining_chunks(resources, audit=self._options.audit)
        sending = asyncio.ensure_future(self._send(chunks, last=False))
        try:
            if obstacles := await self._while_active(self._files.compare_frozen(resources)):
                raise Refusal(obstacles)
            await self._while_active(self._dumper.sync_home())
            if (there := self._dumper.destination_view) and not self._task.handle.served_view:
                self._home_sync = DirectWriteSync(self._task.spec, self._info.epoch, there)
            await self._while_active(sending)
        finally:
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)
        await self._while_active(self._send(self._last_chunks(resources, images), last=True))
        self.end_phase("send the rest")

    async def commit(self) -> None:
        if self._home_sync:
            await self._direct_writes.before_handover(self._info.move, self._home_sync)
        await self._task.handle.call(keeper.Commit())

    def _find_shared_objects(self, resources: OpenResources) -> dict[int, str]:
        with_files = precopies_unlinked_files(self._task)
        return shared_objects.mapped_by(resources.host_pids.values(), with_files=with_files).links

    async def _measure(
        self, resources: OpenResources, memory_bytes: int, shared: dict[int, str]
    ) -> measure.Measurements:
        folders, protect = self._task.handle.private_folders(), uses_write_protection(self._task, self._settings)
        means = measure.Means(self._dumper.lazy_pages, protect, shared)
        return await asyncio.to_thread(
            measure.measure, resources, folders, self._dumper.own_image(), memory_bytes, means
        )

    async def _predict(self, measured: measure.Measurements) -> None:
        """Estimate the move and choose its mode. Refuse it if the freeze would exceed the budget."""
        destination, profile = self._info.destination, measured.profile
        if profile.precopy_bytes + profile.freeze_only_bytes > move_estimate.SMALL_BYTES:
            await self._connect()
            assert self._sender is not None
            link_rate = await self._while_active(asyncio.to_thread(self._sender.measure_link))
            self._stats.record_link_speed(destination, link_rate)
        rate = self._stats.bytes_per_second(destination)
        self._parameters = move_estimate.MoveParameters(
            max(rate, min(rate / measured.compression_ratio, COMPRESSED_BYTES_PER_SECOND)),
            measured.freeze_seconds * self._stats.freeze_factor,
            least_speed=self._settings.least_speed if self._task.handle.may_be_throttled else 1.0,
            budget_seconds=self._budget_seconds,
        )
        self.estimate = move_estimate.predict(profile, self._parameters, self._options.mode or self._settings.mode)
        self._expected_seconds, self._freeze_only_bytes = self.estimate.freeze_seconds, profile.freeze_only_bytes
        self._check_budget("Its")

    def _check_budget(self, subject: str) -> None:
        if self._expected_seconds > self._budget_seconds:
            expected, budget = format_duration(self._expected_seconds), format_duration(self._budget_seconds)
            problem = f"{subject} freeze would take about {expected}, and the budget is {budget}."
            raise Refusal([Reason(ReasonCode.MAX_FREEZE, f"{problem} {freeze_budget.REMEDY}")])

    async def _send_more(self, chunks: Chunks) -> None:
        await self._while_active(self._send(chunks, last=False))

    def _last_chunks(self, resources: OpenResources, images: patch_file_images.Images) -> Chunks:
        """Yield the files that the comparison in the freeze has asked for, and then the patched images."""
        wanted = self._files.to_copy
        yield from self._copier.pack(wanted)
        copies = self._copier.copies(wanted)
        if changed := wanted.keys() - copies.keys():
            raise SojournError(f"{display_path(min(changed))} changed while it was being sent. Try again.")
        copies |= yield from self._copier.pack_name_caches(resources.name_caches)
        replacements = {path: (copy.path, copy.mode) for path, copy in copies.items()}
        yield from patched_images(
            patch_file_images.patch(images, self._environment.criu, replacements, self._runtime, self._task.spec)
        )

    async def _flush_again(self, precopy: PreCopy) -> None:
        """Flush what the task has written during the rounds, and make up for the time that this takes."""
        began = time.monotonic()
        await self._while_active(self._files.flush_ahead(self._checked))
        if time.monotonic() - began > _STALE_SECONDS:
            await precopy.catch_up()
            self.end_phase("flush")

    async def _announce_shared(self, names: dict[int, bytes]) -> None:
        await self._call(migration.ExpectSharedMemory(self._info.move, names), ANSWER_SECONDS)

    async def _find_probes(self, probes: tuple[SharingProbe, ...]) -> tuple[bool, ...]:
        return await self._call(migration.FindProbes(self._info.move, probes), HELPER_TIMEOUT_SECONDS + ANSWER_SECONDS)
