"""The pseudo-terminals that a task has made, and its descriptors of /dev/tty."""

from typing import Any

from sojourn_migrator.supplements.base import Supplement
from sojourn_migrator.supplements.terminals.contents import Contents
from sojourn_migrator.supplements.terminals.sessions import Sessions

ALL: tuple[Supplement[Any], ...] = (Sessions(), Contents())
