"""The attributes of processes and threads: limits, sandboxes, and what `prctl` and the scheduler keep."""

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

_REFUSING = (Status(), Landlock(), Keyrings())
# A restore goes backwards: keys must exist before areas get them, and a seal, a personality or MDWE bars changes.
_OF_MEMORY = (FutureLocks(), Settings(), Areas(), Placement(), ProtectionKeys())
ALL = (*_REFUSING, CpuLimit(), CpuTimers(), Traps(), *_OF_MEMORY, Limits())
