"""Carries the attributes of processes and threads: limits, sandboxes, and the settings of `prctl` and the scheduler."""

from sojourn_migrator.supplements.attributes.areas import Areas
from sojourn_migrator.supplements.attributes.cpu_limit import CpuLimit
from sojourn_migrator.supplements.attributes.cpu_timers import CpuTimers
from sojourn_migrator.supplements.attributes.future_locks import FutureLocks
from sojourn_migrator.supplements.attributes.keyrings import Keyrings
from sojourn_migrator.supplements.attributes.landlock import Landlock
from sojourn_migrator.supplements.attributes.limits import Limits
from sojourn_migrator.supplements.attributes.placement import Placement
from sojourn_migrator.supplements.attributes.protection_keys import ProtectionKeys
from sojourn_migrator.supplements.attributes.settings import Settings
from sojourn_migrator.supplements.attributes.status import Status
from sojourn_migrator.supplements.attributes.traps import Traps

_CHECKS = (Status(), Landlock(), Keyrings())
# A restore runs these in reverse. Protection keys must exist before memory areas get them, and a seal, a personality or
# MDWE forbids later changes.
_MEMORY = (FutureLocks(), Settings(), Areas(), Placement(), ProtectionKeys())
ALL = (*_CHECKS, CpuLimit(), CpuTimers(), Traps(), *_MEMORY, Limits())
