"""What waits in sockets, and their options."""

from typing import Any

from sojourn_migrator.supplements.base import Supplement

ALL: tuple[Supplement[Any], ...] = ()
