"""What threads are in the middle of: their waits, timers and robust mutexes."""

from typing import Any

from sojourn_migrator.supplements.base import Supplement

FIRST: tuple[Supplement[Any], ...] = ()
ALL: tuple[Supplement[Any], ...] = ()
