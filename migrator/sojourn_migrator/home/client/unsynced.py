"""Remembers the task's changes until they are on the home's disk, so that no crash of the home loses one unseen."""

from collections import defaultdict, deque
from typing import NamedTuple

from sojourn.text import MIB
from sojourn_migrator.home.client.nodes import FileNode
from sojourn_migrator.linux.ranges import Ranges

SYNC_SECONDS = 5.0  # A change is written to disk after this long, as ext4 does with its journal.
SYNC_BYTES, MAX_BYTES = 32 * MIB, 128 * MIB  # Past the first a sync begins at once, and past the second writes wait.
_RECORD_BYTES = 256


class DataChange(NamedTuple):
    """A write that the server has acknowledged, or without data a change of the file's size to `offset`."""

    request_id: int
    node: FileNode
    offset: int
    data: bytes | None


class UnsyncedChanges:
    """Keeps the changes in the order of their requests."""

    def __init__(self) -> None:
        self._data: deque[DataChange] = deque()
        # The names that were made or removed, each with its request's id and the node that it should now lead to.
        self.names: dict[tuple[FileNode, bytes], tuple[int, FileNode | None]] = {}
        self.changing: set[tuple[FileNode, bytes]] = set()  # the names that an unanswered request may have changed
        self._synced_ids: dict[FileNode, int] = {}
        self.size_bytes = 0

    def __bool__(self) -> bool:
        return bool(self._data or self.names)

    def add_data(self, change: DataChange) -> None:
        self._data.append(change)
        self.size_bytes += len(change.data or b"") + _RECORD_BYTES

    def file_synced(self, node: FileNode, request_id: int) -> None:
        if self._data:
            self._synced_ids[node] = request_id

    def all_synced(self, request_id: int) -> None:
        while self._data and self._data[0].request_id <= request_id:
            self.size_bytes -= len(self._data.popleft().data or b"") + _RECORD_BYTES
        self.names = {key: value for key, value in self.names.items() if value[0] > request_id}
        self._synced_ids = {node: synced for node, synced in self._synced_ids.items() if synced > request_id}

    def to_repair(self) -> tuple[list[DataChange], set[FileNode]]:
        """Return what the remaining files must contain: the writes without what was cut off, and then the sizes.

        Also return the files that have a part which the task has cut off and not written again. Such a file cannot be
        repaired, because data in that part may be old or may be another writer's.
        """
        writes, sizes, limits = list[DataChange](), dict[FileNode, DataChange](), dict[FileNode, int]()
        for change in reversed(self._data):
            node, limit = change.node, limits.get(change.node, 1 << 63)
            if change.request_id <= self._synced_ids.get(node, 0) or not (node.path or node.handles):
                continue
            if self.changing.intersection(node.names):
                continue
            if change.data is None:
                limits[node], sizes[node] = min(limit, change.offset), change._replace(offset=node.status.size)
            elif change.offset < limit:
                writes.append(change._replace(data=change.data[: limit - change.offset]))
        written = defaultdict[FileNode, Ranges](Ranges)
        for write in writes:
            written[write.node].update([(write.offset, write.offset + len(write.data or b""))])
        uncertain = {
            node
            for node, cut in limits.items()
            if sum(end - start for start, end in written[node].within(cut, node.status.size)) < node.status.size - cut
        }
        return [*reversed(writes), *sizes.values()], uncertain
