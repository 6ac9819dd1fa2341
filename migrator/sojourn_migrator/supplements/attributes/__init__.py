"""Carries the attributes of processes and threads: limits, sandboxes, and the settings of `prctl` and the scheduler."""

from sojourn_migrator.supplements.attributes.cpu_limit import CpuLimit
from sojourn_migrator.supplements.attributes.cpu_timers import CpuTimers
from sojourn_migrator.supplements.attributes.future_locks import FutureLocks
from sojourn_migrator.supplements.attributes.keyrings import KeyringCheck
from sojourn_migrator.supplements.attributes.landlock import LandlockCheck
from sojourn_migrator.supplements.attributes.limits import ResourceLimits
from sojourn_migrator.supplements.attributes.memory_areas import MemoryAreas
from sojourn_migrator.supplements.attributes.numa_policies import NumaPolicies
from sojourn_migrator.supplements.attributes.protection_keys import ProtectionKeys
from sojourn_migrator.supplements.attributes.settings import Settings
from sojourn_migrator.supplements.attributes.sigtrap import IgnoredSigtrap
from sojourn_migrator.supplements.attributes.status_checks import StatusChecks

_CHECKS = (StatusChecks(), LandlockCheck(), KeyringCheck())
# A restore runs these in reverse. Protection keys must exist before memory areas get them, and a seal, a personality or
# MDWE forbids later changes.
_MEMORY = (FutureLocks(), Settings(), MemoryAreas(), NumaPolicies(), ProtectionKeys())
ALL = (*_CHECKS, CpuLimit(), CpuTimers(), IgnoredSigtrap(), *_MEMORY, ResourceLimits())
