"""The state of descriptors other than sockets."""

from typing import Any

from sojourn_migrator.supplements.base import Supplement

ALL: tuple[Supplement[Any], ...] = ()
