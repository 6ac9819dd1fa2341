"""Kernel state that CRIU drops or gets wrong, which the keeper saves in images of Sojourn's own, beside CRIU's.

They are saved in the order of `ALL`, and restored or rolled back in the opposite order.
"""

from typing import Any

from sojourn_migrator.supplements import attributes, descriptors, ipc, process, sockets, terminals, tree
from sojourn_migrator.supplements.base import Supplement
from sojourn_migrator.supplements.unsupported import Unsupported

# These may write to the task's memory, so they come before the page stream reads that.
FIRST: tuple[Supplement[Any], ...] = (*process.FIRST, *descriptors.FIRST)
REST: tuple[Supplement[Any], ...] = (
    Unsupported(),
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
