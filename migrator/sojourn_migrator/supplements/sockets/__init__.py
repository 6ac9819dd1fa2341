"""Carries the unread messages, the options and the peer credentials of sockets."""

from sojourn_migrator.supplements.sockets.socket_state import Sockets
from sojourn_migrator.supplements.sockets.unix_peers import UnixPeers

ALL = (Sockets(), UnixPeers())
