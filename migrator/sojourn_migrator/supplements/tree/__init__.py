"""Carries the structure of a task's process tree: parents, sessions, groups, zombies and stopped children."""

from sojourn_migrator.supplements.tree.death_signals import DeathSignalCheck
from sojourn_migrator.supplements.tree.family import ProcessTree
from sojourn_migrator.supplements.tree.stops import StoppedProcesses

ALL = (ProcessTree(), DeathSignalCheck(), StoppedProcesses())
