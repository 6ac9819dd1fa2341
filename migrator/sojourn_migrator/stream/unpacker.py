"""Writes chunks into a pod in which nothing runs yet. No path in a chunk can lead out of the pod's areas."""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from math import inf
from pathlib import Path

from sojourn.errors import SojournError
from sojourn_migrator.criu.installation import CriuInstallation
from sojourn_migrator.linux import syscalls
from sojourn_migrator.messages import keeper
from sojourn_migrator.storage import spool
from sojourn_migrator.stream.criu_page_files import CriuPageFiles, pwrite_all
from sojourn_migrator.stream.lazy_page_store import LazyPageStore
from sojourn_migrator.stream.pieces import AREAS, Data, Deletion, HardLink, LazyData, Node, Pages, Piece

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# Root opens the files in these areas by path. A link there could lead anywhere, and a FIFO would block root for ever.
_OPENED_BY_ROOT = (keeper.IMAGES, keeper.OWN_IMAGE_AREA, spool.FOLDER)
_SAFE_TYPES = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFSOCK)
_SPECIAL_FILE_ERROR = "The page stream holds a link or a special file among the task's images or output."


@contextmanager
def _rejecting_bad_values() -> Iterator[None]:
    """Report a number that fits no system call, or a name with a NUL in it, as an error in the stream.

    Python itself refuses both, with OverflowError and ValueError.
    """
    try:
        yield
    except (OverflowError, ValueError) as error:
        raise SojournError(f"A file's description holds a value that no file can have: {error}.") from None


class Unpacker:
    """Writes the files, images and memory that a `Packer` has read. It blocks, so it is driven from one thread."""

    def __init__(
        self, inside: Path, criu: CriuInstallation, max_bytes: float = inf, areas: Mapping[str, str] | None = None
    ) -> None:
        """`areas` has the folder of each area that may be written, if they are not the page stream's."""
        self._inside, self._areas = inside, areas or {area: area for area in AREAS}
        self.pages = CriuPageFiles(inside / keeper.IMAGES, criu)
        self.store = LazyPageStore(inside / keeper.LAZY_PAGE_STORE, max_bytes)
        self._file: tuple[int, Node] | None = None
        self._folders: list[Node] = []
        self.bytes_received = self.image_bytes = 0

    @_rejecting_bad_values()
    def take(self, pieces: tuple[Piece, ...], payload: memoryview) -> None:
        if sum(piece.length for piece in pieces if isinstance(piece, Data | Pages | LazyData)) != len(payload):
            raise SojournError("A chunk of the page stream is not as long as its pieces.")
        self.bytes_received += len(payload)
        for piece in pieces:
            if isinstance(piece, Data):
                if self._file is None:
                    raise SojournError("The page stream holds data that belongs to no file.")
                if piece.hole_bytes:
                    syscalls.punch_hole(self._file[0], piece.offset, piece.hole_bytes)
                pwrite_all(self._file[0], payload[: piece.length], piece.offset)
                payload = payload[piece.length :]
                continue
            self.finish_file()
            if isinstance(piece, Pages):
                self.pages.put(piece.pid, piece.address, payload[: piece.length])
                payload, self.image_bytes = payload[piece.length :], self.image_bytes + piece.length
            elif isinstance(piece, Node):
                self._node(piece)
            elif isinstance(piece, HardLink):
                self._link(piece)
            elif isinstance(piece, Deletion):
                with self._parent(piece.area, piece.place) as parent, suppress(FileNotFoundError):
                    os.unlink(piece.place[-1], dir_fd=parent)
            else:
                length = piece.length if isinstance(piece, LazyData) else 0
                self.store.take(piece, payload[:length])
                payload = payload[length:]

    @_rejecting_bad_values()
    def finish(self) -> None:
        self.finish_file()
        self.pages.finish()
        self.store.finish()
        # Folders come last, because creating a file changes its folder's time, and the file would inherit the ACL.
        for node in reversed(self._folders):
            with self._parent(node.area, node.place) as parent:
                self._set_metadata(os.open(node.place[-1], _FOLDER, dir_fd=parent), node)

    def close(self) -> None:
        self.pages.close()
        self.store.close()
        if self._file:
            os.close(self._file[0])
            self._file = None

    def _node(self, node: Node) -> None:
        if node.area in _OPENED_BY_ROOT and stat.S_IFMT(node.mode) not in _SAFE_TYPES:
            raise SojournError(_SPECIAL_FILE_ERROR)
        with self._parent(node.area, node.place) as parent:
            name = node.place[-1]
            if stat.S_ISDIR(node.mode):
                with suppress(FileExistsError):
                    os.mkdir(name, 0o700, dir_fd=parent)
                self._folders.append(node)
                return
            if node.precopied_as:
                with self._parent(node.area, (node.precopied_as,)) as top:
                    os.rename(node.precopied_as, name, src_dir_fd=top, dst_dir_fd=parent)
            if not (keep := node.keep or node.precopied_as):
                with suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=parent)
            if stat.S_ISREG(node.mode):
                flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK | (0 if keep else os.O_CREAT | os.O_EXCL)
                self._file = os.open(name, flags, 0o600, dir_fd=parent), node
                os.ftruncate(self._file[0], node.size)
                return
            if stat.S_ISLNK(node.mode):
                os.symlink(node.target, name, dir_fd=parent)
            else:
                os.mknod(name, node.mode, node.device, dir_fd=parent)
                os.chmod(name, stat.S_IMODE(node.mode), dir_fd=parent)
            os.chown(name, node.uid, node.gid, dir_fd=parent, follow_symlinks=False)
            os.utime(name, ns=node.times_ns, dir_fd=parent, follow_symlinks=False)

    def _link(self, link: HardLink) -> None:
        if link.area in _OPENED_BY_ROOT and link.first_area not in _OPENED_BY_ROOT:
            raise SojournError(_SPECIAL_FILE_ERROR)
        with self._parent(link.first_area, link.first_place) as old, self._parent(link.area, link.place) as new:
            os.link(link.first_place[-1], link.place[-1], src_dir_fd=old, dst_dir_fd=new, follow_symlinks=False)

    def finish_file(self) -> None:
        if self._file:
            (fd, node), self._file = self._file, None
            self._set_metadata(fd, node)

    @staticmethod
    @_rejecting_bad_values()
    def _set_metadata(fd: int, node: Node) -> None:
        """Set a file's owner, extended attributes, mode and times, and close its descriptor."""
        with syscalls.closing_fd(fd):
            os.fchown(fd, node.uid, node.gid)  # This clears the set-id bits, so it comes before the mode.
            for name, value in node.attributes:
                os.setxattr(fd, name, value)
            os.fchmod(fd, stat.S_IMODE(node.mode))
            os.utime(fd, ns=node.times_ns)

    @contextmanager
    def _parent(self, area: str, path: tuple[bytes, ...]) -> Iterator[int]:
        """Yield a descriptor of the folder that holds a path. Follow no link, and reject a path out of the area."""
        if (
            area not in self._areas
            or not path
            or any(part in (b"", b".", b"..") or {0, 47} & set(part) for part in path)
        ):
            raise SojournError("The page stream names a path outside the pod.")
        fd = os.open(self._inside / self._areas[area], _FOLDER)
        try:
            for part in path[:-1]:
                fd, outer = os.open(part, _FOLDER, dir_fd=fd), fd
                os.close(outer)
            yield fd
        finally:
            os.close(fd)
