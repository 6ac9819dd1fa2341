"""Saves and restores the kernel state that CRIU drops or gets wrong.

Each supplement handles one kind of state, which the keeper saves in an image of Sojourn's own, beside CRIU's images.
The supplements are saved in the order of `ALL`, and are restored or rolled back in the opposite order. base.py
describes their steps.
"""

from typing import Any

from sojourn_migrator.supplements import attributes, descriptors, ipc, process, sockets, terminals, tree
from sojourn_migrator.supplements.base import Supplement
from sojourn_migrator.supplements.unsupported import ProcessChecks

# These supplements may write to the task's memory, so they are saved before the page stream reads that memory.
FIRST: tuple[Supplement[Any], ...] = (*process.FIRST, *descriptors.FIRST)
REST: tuple[Supplement[Any], ...] = (
    ProcessChecks(),
    *tree.ALL,
    *process.ALL,
    *attributes.ALL,
    *ipc.ALL,
    *sockets.ALL,
    *descriptors.ALL,
    *terminals.ALL,
)
ALL = (*FIRST, *REST)
NAMES = frozenset(supplement.name for supplement in ALL)
