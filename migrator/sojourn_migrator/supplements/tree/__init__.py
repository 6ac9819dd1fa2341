"""The shape of a task's tree of processes: parents, sessions, groups, zombies and stopped children."""

from typing import Any

from sojourn_migrator.supplements.base import Supplement
from sojourn_migrator.supplements.tree.death_signals import DeathSignals
from sojourn_migrator.supplements.tree.family import Family
from sojourn_migrator.supplements.tree.stops import Stops

ALL: tuple[Supplement[Any], ...] = (Family(), DeathSignals(), Stops())
