"""The client's records of the home's files: a node for each file that the kernel knows, and a handle for each open."""

import errno
import itertools
import os
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from sojourn.model.homes import FileStatus
from sojourn_migrator.home.wire import FilePlace, FolderEntry

CACHE_SECONDS = 1.0  # A name or a status is trusted for this long. Opening or locking a file always asks the home.
ROOT_ID = 1  # The kernel knows the root of every FUSE mount by this number.
_numbers = itertools.count(ROOT_ID + 1)


class FileNode:
    """One file on the home, under all its names."""

    def __init__(self, status: FileStatus, mount: "FileNode | None", root_path: bytes = b"") -> None:
        self.id, self.status, self.mount, self.root_path = next(_numbers), status, mount or self, root_path
        self.is_folder = stat.S_ISDIR(status.mode)
        self.fresh_until = 0.0  # for `status`
        self.lookups = 0  # the kernel's count of references
        self.names: list[tuple[FileNode, bytes]] = []
        self.last_name = b""  # This outlasts the name's removal.
        self.children: dict[bytes, FileNode] = {}
        self.handles: list[FileHandle] = []
        # The node leads to a mount point, so the client answers for it by itself. Otherwise a task that works on a
        # share would depend on its home.
        self.is_fixed = False
        # Files on two of the home's devices can have the same inode number, and here they have one device number.
        # `diff` would take them for one file, and `find` for a loop, so the later one gets another number.
        self.inode_mask = 0
        self.cached_stamp: tuple[int, int, int] | None = None  # the file's `stamp` if the kernel's pages are of it
        self.shown_stamp: tuple[int, int, int] | None = None  # the `stamp` that the kernel was last given
        self.head: bytes | None = None  # a link's target, or a file's beginning that came with the reply to an open
        self.unanswered_writes = 0
        # Some file systems number their folders anew at each boot, so after one a folder is known by its path alone.
        self.has_old_inode = False

    @property
    def kernel_id(self) -> int:
        return ROOT_ID if self.root_path else self.id

    @property
    def inode(self) -> int:
        return self.status.inode ^ self.inode_mask

    @property
    def stamp(self) -> tuple[int, int, int]:
        return self.status.size, self.status.modified_ns, self.status.changed_ns

    @property
    def path(self) -> bytes:
        """The node's last known path, or nothing if it has none."""
        names, node = [], self
        while node.names:
            node, name = node.names[-1]
            names.append(name)
        return b"/".join((node.root_path, *reversed(names))) if node.root_path else b""

    def update(self, status: FileStatus | None, fresh_until: float | None = None) -> None:
        """Take a status that has just come, or with `fresh_until` one that was fetched in advance and may be older."""
        if status and not (fresh_until and fresh_until < self.fresh_until):
            before, self.status = self.stamp, status
            self.fresh_until = 0.0 if self.unanswered_writes else fresh_until or time.monotonic() + CACHE_SECONDS
            if self.head is not None and self.stamp != before:
                self.head = None

    def raise_write_error(self) -> None:
        """Raise the error of a write that the task takes for done. A move would lose it, and so is refused."""
        if number := max((handle.error for handle in self.handles), default=0):
            raise OSError(number, os.strerror(number))

    def show(self) -> FileStatus:
        """Return the status for a reply to the kernel."""
        self.shown_stamp = self.stamp
        return self.status

    def entry(self, name: bytes, inode: int = 0) -> FilePlace:
        """Return the place of a name in this folder."""
        is_checked = not (self.is_fixed or self.root_path or self.has_old_inode)
        parent, own_name = (self.names[-1][0].id, self.names[-1][1]) if self.names else (0, b"")
        return FilePlace(self.id, self.path, self.status.inode * is_checked, name, inode, 0, parent, own_name)

    def place(self, *, by_name: bool = False) -> FilePlace:
        """Return the node's place. An open handle is the surest way to a file, but says nothing about its names."""
        if self.is_folder and (self.names or not self.handles):
            return self.entry(b"")
        if self.handles and not (by_name and self.names):
            return FilePlace(handle=self.handles[0].id)
        if not self.names:
            raise OSError(errno.ESTALE, "The file has no known name.")
        folder, name = self.names[-1]
        return folder.entry(name, self.status.inode)

    def leads_to_mount(self, name: bytes) -> bool:
        return name in self.children and self.children[name].is_fixed

    def attach(self, name: bytes, child: "FileNode") -> None:
        """Record that a name leads to a file. The name that was confirmed last is the one in the file's `place`."""
        if self.children.get(name) is child:
            child.names.remove((self, name))
        else:
            self.detach(name)
            if child.is_folder and child.names:  # Somebody else has renamed the folder.
                child.names[0][0].detach(child.names[0][1])
            self.children[name] = child
        child.names.append((self, name))
        child.last_name = name

    def detach(self, name: bytes) -> "FileNode | None":
        if child := self.children.pop(name, None):
            child.names.remove((self, name))
            child.fresh_until = 0.0
        return child

    def can_be(self, status: FileStatus, folder: "FileNode", *, is_known_name: bool) -> bool:
        """Return whether this node can stand for a file with its inode number that was found in a folder.

        The home may have given the number of a deleted file to a new one. The kernel may still trust the old name,
        which must not lead to the new file.
        """
        if (self.status.mode ^ status.mode) >> 12:
            return False
        if self.is_folder:
            return self not in folder.with_ancestors()
        return is_known_name or bool(self.handles) or (bool(self.names) and status.links > 1)

    def with_ancestors(self) -> Iterator["FileNode"]:
        yield (node := self)
        while node.names:
            yield (node := node.names[-1][0])


@dataclass(eq=False)
class FileHandle:
    """One open file description of the task's."""

    node: FileNode
    flags: int
    id: int = field(default_factory=lambda: next(_numbers))
    written_bytes: int = 0
    # The error of a write that had already been acknowledged. Each write and close gets it, until an fsync has.
    error: int = 0
    is_short_of_room: bool = False
    own_lock_owner: int | None = None  # The owner of the description's OFD locks, once a query has shown it.
    # Of a folder: the entries that the kernel has not read yet, their position, and whether they are the last.
    entries: list[FolderEntry] = field(default_factory=list)
    position: int | None = None
    has_last_entries: bool = False


@dataclass
class OpenRetry:
    """The kernel's second try to open a name. There is no third, so the home holds on to the file that it finds."""

    name: bytes
    until: float
    node: FileNode | None = None  # what the lookup has found
    handle: int = field(default_factory=lambda: next(_numbers))


class NodeTable:
    """Finds nodes by the kernel's numbers and by the home's, and keeps the statuses that were fetched in advance."""

    def __init__(self) -> None:
        self.by_id: dict[int, FileNode] = {}
        self.handles: dict[int, FileHandle] = {}
        self._by_inode: dict[tuple[FileNode, int], list[FileNode]] = {}  # by mount and inode, one for each device
        # The threads whose open has met a replaced file, and which the kernel now has look its name up again.
        self.retries: dict[int, OpenRetry] = {}
        # For each folder: until when the entry counts, the lookups since it was made, and the fetched statuses.
        self.listings: dict[FileNode, tuple[float, int, dict[bytes, FileStatus]]] = {}

    def add_fixed(self, folder: FileNode, name: bytes, status: FileStatus) -> FileNode:
        if (node := folder.children.get(name)) is None:
            node = FileNode(status, folder.mount)
            node.is_fixed, self.by_id[node.id] = True, node
            folder.attach(name, node)
        folder.is_fixed = True
        return node

    def enter(self, folder: FileNode, name: bytes, status: FileStatus, fresh_until: float | None = None) -> FileNode:
        """Return the node of a file that was found under a name, and count the reference that the kernel will get."""
        node = named = folder.children.get(name)
        if named and named.has_old_inode and stat.S_ISDIR(status.mode):
            named.has_old_inode, named.status = False, status
            self._by_inode.setdefault((folder.mount, status.inode), []).append(named)
        if not (named and named.status.inode == status.inode and named.status.device == status.device):
            alike = self._by_inode.get((folder.mount, status.inode), ())
            node = next((one for one in alike if one.status.device == status.device), None) if alike else None
            if node is None and named and named.status.inode == status.inode:  # A reboot can change device numbers.
                node = named
        if node is None or not node.can_be(status, folder, is_known_name=node is named):
            if node:
                self.retire(node)
            node = FileNode(status, folder.mount)
            self.by_id[node.id], alike = node, self._by_inode.setdefault((folder.mount, status.inode), [])
            others = (*alike, *folder.with_ancestors()) if node.is_folder else alike
            if any(other.inode == status.inode and other.is_folder == node.is_folder for other in others):
                node.inode_mask = node.id << 40
            alike.append(node)
        folder.attach(name, node)
        node.update(status, fresh_until)
        node.lookups += 1
        return node

    def distrust_folder_inodes(self) -> None:
        for node in self.by_id.values():
            if node.is_folder:
                self.retire(node)
                node.has_old_inode = True

    def retire(self, node: FileNode) -> None:
        """Note that a node's file is gone, so that a new file with its inode number gets a new node."""
        if node in (alike := self._by_inode.get(key := (node.mount, node.status.inode), [])):
            alike.remove(node)
            if not alike:
                del self._by_inode[key]

    def forget(self, node: FileNode, count: int) -> None:
        node.lookups -= count
        if node.lookups <= 0 and not (node.is_fixed or node.root_path):
            self.retire(node)
            self.by_id.pop(node.id, None)
            self.listings.pop(node, None)
            for folder, name in node.names:  # The node keeps its names, for a repair after a crash of the home.
                if folder.children.get(name) is node:
                    del folder.children[name]
