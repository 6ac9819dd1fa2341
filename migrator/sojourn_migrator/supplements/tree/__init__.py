"""Carries the structure of a task's process tree: parents, sessions, groups, zombies and stopped children."""

from sojourn_migrator.supplements.tree.death_signals import DeathSignals
from sojourn_migrator.supplements.tree.family import Family
from sojourn_migrator.supplements.tree.stops import Stops

ALL = (Family(), DeathSignals(), Stops())
