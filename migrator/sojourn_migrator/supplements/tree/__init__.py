"""Carries the structure of a task's process tree: parents, sessions, groups, zombies and stopped children."""

from sojourn_migrator.supplements.tree.death_signals import DeathSignalCheck
from sojourn_migrator.supplements.tree.process_tree import ProcessTree
from sojourn_migrator.supplements.tree.stopped_processes import StoppedProcesses

ALL = (ProcessTree(), DeathSignalCheck(), StoppedProcesses())
