"""Carries the unread messages, the options and the peer credentials of sockets."""

from sojourn_migrator.supplements.sockets.peers import UnixPeers
from sojourn_migrator.supplements.sockets.supplement import Sockets

ALL = (Sockets(), UnixPeers())
