"""The state of processes and threads."""

from typing import Any

from sojourn_migrator.supplements.base import Supplement

FIRST: tuple[Supplement[Any], ...] = ()
ALL: tuple[Supplement[Any], ...] = ()
