"""Measures how much memory a host has left, and says at which levels guests must give way to its owner.

The keepers and the migrator use the same levels, but each measures for itself, so that neither needs the other.
"""

import re
from dataclasses import dataclass

from sojourn.system.cgroups import Cgroup
from sojourn.system.procfs import read
from sojourn.text import GIB, MIB

_LEAST_MARGIN_BYTES = 64 * MIB  # Twice this is the default of memory_reserve.
_MOST_MARGIN_SHARE = 0.05  # of the host's memory
_MARGIN_SHARE_OF_OWNER = 0.25  # The owner's programs need room for their code and files in the page cache.
# With more than this share of memory available, the owner's pressure has a cause that no guest can remove.
_PRESSURE_SHARE = 0.25
# As Debian configures it, systemd-oomd kills once a user's pressure has been above 0.5 for 20 s. It also kills at once
# when less than a tenth of both memory and swap is left. The levels below come before those.
_SHORT_PRESSURE, _CRITICAL_PRESSURE, _CRITICAL_PRESSURE_SECONDS = 0.2, 0.4, 12.0
_OOMD_MEMORY_SHARE, _LOW_SWAP_SHARE, _CRITICAL_SWAP_SHARE = 0.11, 0.25, 0.15
_GUEST_SWAP_SHARE = 0.5  # Guests' pages go to swap only until it is this full.
_OOMD = Cgroup("system.slice/systemd-oomd.service")
_DAEMONS = Cgroup("system.slice")  # Moves and checkpoints cause pressure there, which is not the owner's.


@dataclass(frozen=True)
class HostMemory:
    """One measurement of a host's memory."""

    total_bytes: int
    available_bytes: int  # This includes the page cache that the kernel can drop.
    owner_bytes: int = 0
    owner_pressure: float = 0.0  # the share of about the last 10 s in which a program of the owner's waited for memory
    swap_bytes: int = 0
    swap_free_bytes: int = 0
    has_oomd: bool = False

    @classmethod
    def measure(cls, pods: Cgroup, keepers: Cgroup) -> "HostMemory":
        """Measure the host, which is everything under the parent of the cgroup `pods`."""
        sizes = {name: int(kib) << 10 for name, kib in re.findall(r"(\w+): +(\d+) kB", read("/proc/meminfo"))}
        limit, free = pods.memory_limit_and_free()
        others = set(pods.parent.children()) - {pods, _DAEMONS, *keepers.with_ancestors()}
        owners = [group for group in others if group.populated()]
        waits = (re.match(r"some avg10=(\S+)", group.read("memory.pressure")) for group in owners)
        return cls(
            total_bytes=int(min(sizes["MemTotal"], limit)),
            available_bytes=int(min(sizes["MemAvailable"], free)),
            owner_bytes=sum(group.resident_bytes() for group in owners),
            owner_pressure=max((float(match[1]) / 100 for match in waits if match), default=0.0),
            swap_bytes=sizes["SwapTotal"],
            swap_free_bytes=sizes["SwapFree"],
            has_oomd=_OOMD.populated(),
        )

    def level_bytes(self, margins: float) -> int:
        """Return the amount of available memory that leaves the owner this many margins."""
        most = _MOST_MARGIN_SHARE * self.total_bytes
        if self._oomd_sees_swap_below(_LOW_SWAP_SHARE):
            return int(_OOMD_MEMORY_SHARE * self.total_bytes + margins * most)
        return int(margins * max(_LEAST_MARGIN_BYTES, min(most, _MARGIN_SHARE_OF_OWNER * self.owner_bytes)))

    @property
    def owner_waits(self) -> bool:
        return self.owner_pressure >= _SHORT_PRESSURE and self.available_bytes < _PRESSURE_SHARE * self.total_bytes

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
    def is_exhausted(self) -> bool:
        """Whether guests must stand still."""
        return self.owner_waits or self.available_bytes < self.level_bytes(0.5)

    @property
    def guest_swap_bytes(self) -> int:
        """How much more of a guest may go to swap."""
        return max(0, self.swap_free_bytes - int((1 - _GUEST_SWAP_SHARE) * self.swap_bytes))

    @property
    def seconds_to_kill(self) -> float | None:
        """How long this state may last before guests must be killed, or None if the owner is in no danger."""
        if self._oomd_sees_swap_below(_CRITICAL_SWAP_SHARE) and self.available_bytes < self.level_bytes(0):
            return 0.0
        return _CRITICAL_PRESSURE_SECONDS if self.owner_waits and self.owner_pressure >= _CRITICAL_PRESSURE else None

    def _oomd_sees_swap_below(self, share: float) -> bool:
        return self.has_oomd and self.swap_free_bytes < share * self.swap_bytes
