"""What waits in sockets, and their options."""

from typing import Any

from sojourn_migrator.supplements.base import Supplement
from sojourn_migrator.supplements.sockets.peers import UnixPeers
from sojourn_migrator.supplements.sockets.supplement import Sockets

ALL: tuple[Supplement[Any], ...] = (Sockets(), UnixPeers())
