"""Measures how much memory a host has left, and says at which levels guests must give way to its owner.

The keepers and the migrator use the same levels, but each measures for itself, so that neither needs the other.
"""

import math
import re
import time
from dataclasses import dataclass

from sojourn.system import zfs
from sojourn.system.cgroups import Cgroup, stat_value
from sojourn.system.procfs import read
from sojourn.text import GIB, MIB
from sojourn_migrator.linux import oomd

_LEAST_MARGIN_BYTES = 64 * MIB  # Twice this is the default of memory_reserve.
_MOST_MARGIN_SHARE = 0.05  # of the host's memory
_MARGIN_SHARE_OF_OWNER = 0.25  # The owner's programs need room for their code and files in the page cache.
_LEAST_OWNER_BYTES = 64 * MIB  # A few idle logins have less, and are no reason to disturb a task.
# With more than this share of memory available, the owner's pressure has a cause that no guest can remove.
_PRESSURE_SHARE = 0.25
# As Debian configures it, systemd-oomd kills once a user's pressure has been above 0.5 for 20 s.
_SHORT_PRESSURE, _CRITICAL_PRESSURE, _CRITICAL_PRESSURE_SECONDS, _CRITICAL_SHARE = 0.2, 0.4, 12.0, 0.1
_RECENT_SECONDS = 20.0  # Once its cause is gone, any pressure falls below _SHORT_PRESSURE in this time.
# Where it watches swap, systemd-oomd kills at once when less than this share of both memory and swap is left.
_OOMD_SHARE = 0.1
_OOMD_KILL_BYTES = 128 * MIB  # Guests are killed at most this far ahead of that.
_LEAST_KILLED_SHARE = 0.01  # The death of a guest with less of the host's memory would save nobody.
_GUEST_SWAP_SHARE = 0.5  # Beside an owner's programs, guests' pages go to swap only until it is this full.
_FILL_BYTES_PER_SECOND = 4 * GIB  # Programs are taken to allocate memory at most this quickly.
_SYSTEM = ("system.slice", "init.scope")  # Moves and checkpoints cause pressure there, which is not the owner's.


@dataclass(frozen=True)
class HostMemory:
    """One measurement of a host's memory."""

    total_bytes: int
    available_bytes: int  # This includes the page cache that the kernel can drop, and `zfs_bytes`.
    owner_bytes: int = 0
    owner_pressure: float = 0.0  # the share of about the last 10 s in which the owner waited for the host's memory
    swap_bytes: int = 0
    swap_free_bytes: int = 0
    has_oomd: bool = False
    oomd_watches_swap: bool = False
    zfs_bytes: int = 0

    @property
    def has_owner(self) -> bool:
        return self.owner_bytes >= _LEAST_OWNER_BYTES

    def level_bytes(self, margins: float) -> int:
        """Return the amount of available memory that leaves this many margins. Without an owner, swap counts too."""
        most = _MOST_MARGIN_SHARE * self.total_bytes
        margin = max(_LEAST_MARGIN_BYTES, min(most, _MARGIN_SHARE_OF_OWNER * self.owner_bytes))
        level = margins * margin - (0 if self.has_owner else self.swap_free_bytes)
        return int(max(level, self._level_ahead_of_oomd(margins * self._oomd_margin_bytes)))

    @property
    def owner_waits(self) -> bool:
        is_scarce = self.available_bytes < _PRESSURE_SHARE * self.total_bytes
        return self.has_owner and self.owner_pressure >= _SHORT_PRESSURE and is_scarce

    @property
    def is_low(self) -> bool:
        """Whether memory could run out between two measurements."""
        return self.available_bytes < max(GIB, _PRESSURE_SHARE * self.total_bytes)

    @property
    def is_short(self) -> bool:
        """Whether guests must leave."""
        return self.owner_waits or self.available_bytes < self.level_bytes(1)

    @property
    def wanted_bytes(self) -> int:
        """The available memory at which a shortage is over. An arriving task must leave as much."""
        return max(self.level_bytes(2), int(_PRESSURE_SHARE * self.total_bytes) if self.owner_waits else 0)

    @property
    def growth_bytes(self) -> int:
        """How much a guest may grow before the kernel slows it down. This is negative past that level."""
        return -1 if self.owner_waits else self.available_bytes - self.level_bytes(0.75)

    @property
    def fill_seconds(self) -> float:
        """How soon programs could take all of `growth_bytes`, and so when the next measurement is due."""
        return self.growth_bytes / _FILL_BYTES_PER_SECOND

    @property
    def is_exhausted(self) -> bool:
        """Whether guests must stand still."""
        return self.owner_waits or self.available_bytes < self.level_bytes(0.5)

    @property
    def guest_swap_bytes(self) -> int:
        """How much more of a guest may go to swap."""
        kept_bytes = int((1 - _GUEST_SWAP_SHARE) * self.swap_bytes) if self.has_owner else 0
        return max(0, self.swap_free_bytes - kept_bytes)

    def seconds_to_kill(self, guest_bytes: int, *, is_leaving: bool = False) -> float | None:
        """Return how long this state may last before a guest must be killed, or None if that would save no program."""
        if not (self.has_oomd and self.has_owner) or guest_bytes < _LEAST_KILLED_SHARE * self.total_bytes:
            return None
        if self.available_bytes < self._level_ahead_of_oomd(min(self._oomd_margin_bytes / 4, _OOMD_KILL_BYTES)):
            return 0.0
        level = self.level_bytes(0.5) if is_leaving else _CRITICAL_SHARE * self.total_bytes
        is_critical = self.owner_pressure >= _CRITICAL_PRESSURE and self.available_bytes < level
        return _CRITICAL_PRESSURE_SECONDS if is_critical else None

    @property
    def _oomd_margin_bytes(self) -> float:
        return max(2 * _LEAST_MARGIN_BYTES, _MOST_MARGIN_SHARE * self.total_bytes)

    def _level_ahead_of_oomd(self, distance_bytes: float) -> float:
        """Return the available memory below which programs need to take only so much more for oomd's swap rule to act.

        They can take what is above oomd's limit in swap, and what is above it in memory. It does not count ZFS's cache.
        """
        lacking_bytes = distance_bytes - max(0, self.swap_free_bytes - _OOMD_SHARE * self.swap_bytes)
        if self.has_oomd and self.oomd_watches_swap and self.swap_bytes and lacking_bytes > 0:
            return _OOMD_SHARE * self.total_bytes + self.zfs_bytes + lacking_bytes
        return -math.inf


class MemoryMeter:
    """Measures the host, which is everything under the parent of the cgroup `pods`."""

    def __init__(self, pods: Cgroup, keepers: Cgroup) -> None:
        self._pods, self._users = pods, pods.parent / "user.slice"
        self._not_owners = {pods, self._users, *map(Cgroup, _SYSTEM), *keepers.with_ancestors()}
        self._counts: dict[Cgroup | None, tuple[int, float]] = {}  # each counter's value, and when it last rose
        self.oomd_watches_swap = False  # Only the migrator asks systemd-oomd, and it tells the keepers.

    def measure(self, without_uid: int | None = None) -> HostMemory:
        """Measure the host. The programs of the user `without_uid` do not count as the owner's."""
        sizes = {name: int(kib) << 10 for name, kib in re.findall(r"(\w+): +(\d+) kB", read("/proc/meminfo"))}
        limit, free = self._pods.memory_limit_and_free()
        owners, zfs_bytes = self._owners(without_uid), zfs.reclaimable_bytes()
        is_whole = limit >= sizes["MemTotal"]  # Under a cgroup's limit, the machine's swap may be out of reach.
        return HostMemory(
            total_bytes=int(min(sizes["MemTotal"], limit)),
            available_bytes=int(min(sizes["MemAvailable"] + zfs_bytes, free)),
            owner_bytes=sum(group.memory_bytes() for group in owners),
            owner_pressure=self._pressure(owners),
            swap_bytes=sizes["SwapTotal"] if is_whole else 0,
            swap_free_bytes=sizes["SwapFree"] if is_whole else 0,
            has_oomd=oomd.is_running(),
            oomd_watches_swap=self.oomd_watches_swap,
            zfs_bytes=zfs_bytes,
        )

    def is_sole_owner(self, uid: int) -> bool:
        """Return whether this user has programs on the host, and nobody else has any to speak of."""
        if self._slice_of(uid).memory_bytes() < _LEAST_OWNER_BYTES:
            return False
        return sum(group.memory_bytes() for group in self._owners(uid)) < _LEAST_OWNER_BYTES

    def _slice_of(self, uid: int | None) -> Cgroup:
        return self._users / f"user-{uid}.slice"

    def _owners(self, without_uid: int | None) -> list[Cgroup]:
        groups = {*self._pods.parent.children(), *self._users.children()} - self._not_owners
        return [group for group in groups - {self._slice_of(without_uid)} if group.populated()]

    def _pressure(self, owners: list[Cgroup]) -> float:
        """Return the highest pressure that a guest's memory could relieve.

        That takes a host that reclaims memory itself, and a cgroup that is not held back by a limit of its own.
        """
        host_reclaims = self._has_risen(None, stat_value(read("/proc/vmstat"), "pgscan_kswapd"))
        highest = 0.0
        for group in owners:
            events = group.read("memory.events")
            is_at_limit = self._has_risen(group, stat_value(events, "high") + stat_value(events, "max"))
            if host_reclaims and not is_at_limit:
                match = re.match(r"some avg10=(\S+)", group.read("memory.pressure"))
                highest = max(highest, float(match[1]) / 100 if match else 0.0)
        return highest

    def _has_risen(self, counter: Cgroup | None, value: int) -> bool:
        earlier, risen_at = self._counts.get(counter, (value, -math.inf))
        now = time.monotonic()
        risen_at = now if value > earlier else risen_at
        self._counts[counter] = value, risen_at
        return now - risen_at < _RECENT_SECONDS
