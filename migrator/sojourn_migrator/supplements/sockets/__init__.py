"""What waits in sockets, and their options."""

from sojourn_migrator.supplements.sockets.peers import UnixPeers
from sojourn_migrator.supplements.sockets.supplement import Sockets

ALL = (Sockets(), UnixPeers())
