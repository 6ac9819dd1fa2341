"""The version of each protocol. They rise separately, because their two ends are upgraded at different times.

A new kind of request, or a new field with a default, needs no new version. Raise `newest` for a change that an older
peer would misread, and raise `oldest` only when CHANGELOG.md says that such peers are no longer supported.
"""

from typing import NamedTuple

FIRST = 1


class Versions(NamedTuple):
    """The versions of one protocol that this Sojourn speaks."""

    protocol: str
    oldest: int
    newest: int

    def common(self, peers_newest: int) -> int:
        """Return the newest version that both ends speak. If there is none, the peer will refuse the one returned."""
        return max(self.oldest, min(self.newest, peers_newest))

    def rejection(self, version: int) -> str | None:
        """Return why a peer's message of this version is rejected, or None if it is accepted."""
        if self.oldest <= version <= self.newest:
            return None
        spoken = f"{self.newest}" if self.oldest == self.newest else f"{self.oldest} to {self.newest}"
        problem = f"Version {version} of the {self.protocol} was sent to a Sojourn that speaks version {spoken}."
        return f"{problem} Upgrade the older of the two."


# Between daemons on different hosts, which are upgraded one at a time.
WIRE = Versions("wire protocol", 1, 1)
# Between a command and the migrator on its host. A command such as `sojourn run` can outlive an upgrade.
COMMANDS = Versions("command protocol", 1, 1)
# Between a migrator and a keeper, which runs the Sojourn that was installed when its task came to the host. In version
# 2, the keeper lists its features.
KEEPER = Versions("keeper protocol", 1, 2)
# Between the source and the destination of a move, or of a checkpoint's copy.
PAGE_STREAM = Versions("page stream", 1, 1)
