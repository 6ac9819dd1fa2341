"""Decides whether a destination can take a task, by its processor, CRIU, network, free memory and free disk space."""

import asyncio
import platform
import re
import shutil
from collections.abc import Callable, Iterator
from functools import cache

import psutil

from sojourn.model.reasons import Reason, ReasonCode
from sojourn.rpc.versions import PAGE_STREAM
from sojourn.system import zfs
from sojourn.system.cgroups import Cgroup
from sojourn.system.procfs import read
from sojourn.text import MIB, format_size
from sojourn_migrator.criu import cpuinfo, versions
from sojourn_migrator.linux import vector_lengths
from sojourn_migrator.messages.migration import Capabilities, HostProperties, Offer
from sojourn_migrator.supplements import features
from sojourn_migrator.tasks.environment import PodEnvironment

CAPABILITIES = Capabilities(features.SUPPORTED, PAGE_STREAM.newest)
SPARE_DISK_BYTES = 8 * MIB
# CRIU frees its image in steps while it restores, so at most this much is in both the image and the task's memory.
_RESTORE_OVERHEAD_BYTES = 256 * MIB
# The flags of instruction sets, by which a running program has already chosen its code. Other flags concern the kernel.
_INSTRUCTIONS = re.compile(
    r"s?sse.*|pni|avx.*|amx.*|bmi.|fma.?|f16c|v?aes|v?pclmulqdq|sha.*|adx|abm|popcnt|movbe|gfni|rdrand|rdseed|rdtscp|"
    r"cx16|xsave.*|sve.*|sme[^p].*|asimd.*|atomics|crc32|pmull"  # On x86-64, "sme" and "smep" concern the kernel.
)
_LENGTH = "-vector-bits:"


@cache
def instruction_sets() -> frozenset[str]:
    """Return the processor's instruction sets. Those of arm64 include its vector lengths, which must be equal."""
    match = re.search(r"^(?:flags|Features)\s*:(.*)", read("/proc/cpuinfo"), re.MULTILINE)
    lengths = {f"{unit}{_LENGTH}{8 * size}" for unit, size in vector_lengths.default_bytes().items()}
    flags = filter(_INSTRUCTIONS.fullmatch, match[1].split() if match else ())
    return frozenset(flags) | lengths


class HostChecks:
    """Compares this host with what a task needs. `processor` is CRIU's description of this host's processor."""

    def __init__(self, environment: PodEnvironment, processor: bytes, claimed_bytes: Callable[[], int]) -> None:
        self._environment, self._claimed_bytes, self._host = environment, claimed_bytes, environment.config.local.name
        criu, network = environment.criu, environment.config.network.summary
        self.properties = HostProperties(platform.machine(), instruction_sets(), criu.version, network, processor)

    def spare_memory_bytes(self) -> float:
        config = self._environment.config
        available = psutil.virtual_memory().available + zfs.reclaimable_bytes()
        free = min(available, Cgroup(config.local.cgroup).memory_limit_and_free()[1])
        return free - self._claimed_bytes() - config.memory_reserve_bytes(self._host)

    async def cpu_incompatibility(self, offer: Offer) -> str | None:
        """Return why CRIU would not restore on this processor, if so. With identical processors, CRIU is not run."""
        if offer.source_host.criu_cpuinfo == self.properties.criu_cpuinfo:
            return None
        return await asyncio.to_thread(cpuinfo.incompatibility, self._environment.criu, offer.source_host.criu_cpuinfo)

    def refusals(
        self, offer: Offer, reserved_memory_bytes: int, reserved_disk_bytes: int, cpu_problem: str | None
    ) -> Iterator[Reason]:
        """Yield the reasons against the offer. The reserved bytes are those of the other incoming moves."""
        host, here, there = self._host, self.properties, offer.source_host
        problem = cpu_problem and f"is too unlike the task's for CRIU ({cpu_problem})"
        if here.machine != there.machine:
            problem = f"is {here.machine}, and the task runs on {there.machine}"
        elif missing := there.cpu_features - here.cpu_features:
            problem = f"lacks {', '.join(sorted(missing))}"
        if problem:
            yield Reason(ReasonCode.CPU, f"{host}'s processor {problem}. Choose a host of the same kind.")
        if "sve" in there.cpu_features and not any(_LENGTH in flag for flag in there.cpu_features):
            problem = "It comes from a version of Sojourn that does not check the SVE registers, which CRIU loses."
            yield Reason(ReasonCode.CPU, f"{problem} Let it finish where it is, or run it again.")
        if problem := versions.problem_with(self._environment.criu):
            yield Reason(ReasonCode.CRIU_VERSION, f"{host} cannot use its CRIU. {problem} {versions.SETUP_ADVICE}")
        elif versions.without_patch_number(here.criu_version) != versions.without_patch_number(there.criu_version):
            both = f"{host} has CRIU {here.criu_version}, and the source {there.criu_version}."
            yield Reason(ReasonCode.CRIU_VERSION, f"{both} Give both the same, with `sojourn setup --bundle`.")
        if rejection := PAGE_STREAM.rejection(offer.stream_version):
            yield Reason(ReasonCode.STREAM_VERSION, rejection)
        if here.network != there.network:
            networks = f"The pods' network is {here.network} on {host}, and {there.network} on the source."
            yield Reason(ReasonCode.NETWORK_RANGE, f"{networks} Give both the same [network] in sojourn.toml.")

        room = max(0, self.spare_memory_bytes() - reserved_memory_bytes)
        overhead = min(offer.memory_bytes, _RESTORE_OVERHEAD_BYTES)
        needed = max(offer.memory_bytes + overhead, offer.spec.memory_limit_bytes or 0)
        if needed >= room:
            sizes = f"{host} has {format_size(room)} of memory to spare, and the move needs {format_size(needed)}."
            yield Reason(ReasonCode.NO_MEMORY, f"{sizes} Free some, or choose another host.")
        limit_bytes = self._environment.config.files.size_limit
        if offer.own_image and offer.own_image.used_bytes > limit_bytes:
            used, limit = format_size(offer.own_image.used_bytes), format_size(limit_bytes)
            sizes = f"The task's own folders hold {used}, and files.size_limit is {limit} on {host}."
            yield Reason(ReasonCode.NO_DISK, f"{sizes} Choose another host.")
        room = max(0, shutil.disk_usage(folder := self._environment.folder).free - reserved_disk_bytes)
        if (needed := offer.disk_bytes + SPARE_DISK_BYTES) > room:
            sizes = f"{host} has {format_size(room)} free in {folder}, and the move needs {format_size(needed)}."
            yield Reason(ReasonCode.NO_DISK, f"{sizes} Free some, or choose another host.")
