"""The attributes of processes and threads: limits, sandboxes, and what `prctl` and the scheduler keep."""

from typing import Any

from sojourn_migrator.supplements.base import Supplement

ALL: tuple[Supplement[Any], ...] = ()
