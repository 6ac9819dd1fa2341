"""The folder that holds one job's undo log on one file system.

id                   a symbolic link whose target tells this folder from a later one with the same path
registered           the balancer has stored the folder's path and id
MARK/                an interval: each writer's WRITER.log and WRITER.data, and the kept files in files/
MARK.incomplete/     the job cannot go back to this mark or an earlier one, for the cause in the file `cause`
MARK.undone/         the files are back at this mark, and the intervals from there on are being deleted
taken/NUMBER/PATH    what an undo has taken away
"""

import errno
import fcntl
import os
import re
import shutil
import stat
import subprocess
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from sojourn_migrator.linux import syscalls
from sojourn_migrator.undo import entries

PREFIX = b".sojourn-undo-"  # The user's id follows. That folder has one folder for each of the user's jobs.
KEPT_FILES, TAKEN, LOG_SUFFIX, DATA_SUFFIX = b"files", b"taken", b".log", b".data"
INCOMPLETE, UNDONE = b".incomplete", b".undone"
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_NAME = re.compile(rb"([0-9]+)(\.[a-z]+)?")
_NFS_REMOVED = re.compile(rb"\.nfs[0-9a-f]{24}")


def path_in(folder: bytes, name: str) -> bytes:
    return os.path.join(folder, PREFIX + b"%d" % os.geteuid(), name.encode())


def is_removed_on_nfs(path: bytes) -> bool:
    """Return whether a name is the one that NFS gives a removed file for as long as the file is open."""
    return _NFS_REMOVED.fullmatch(os.path.basename(path)) is not None


def sync_folder(path: bytes) -> None:
    with syscalls.closing_fd(os.open(path, os.O_RDONLY | os.O_DIRECTORY)) as fd:
        os.fsync(fd)


def _open_private(path: bytes, folder: int | None, *, create: bool) -> int:
    """Open a folder that no other user can change. Such a user could otherwise have any file overwritten."""
    if create:
        with suppress(FileExistsError):
            os.mkdir(path, 0o700, dir_fd=folder)
    status = os.fstat(fd := os.open(path, _FOLDER, dir_fd=folder))
    if status.st_uid != os.geteuid() or stat.S_IMODE(status.st_mode) & 0o022:
        os.close(fd)
        raise OSError(errno.EPERM, "Another user can change it", path)
    return fd


class LogFolder:
    """Lists, creates and removes a log's intervals. It works through a descriptor, since its path could be swapped."""

    def __init__(self, path: bytes, *, create: bool = False) -> None:
        self.path, (above, name) = path, os.path.split(path)
        with syscalls.closing_fd(_open_private(above, None, create=create)) as users_folder:
            self.fd = _open_private(name, users_folder, create=create)
            if create:
                with suppress(FileExistsError):
                    os.symlink(os.urandom(8).hex(), b"id", dir_fd=self.fd)
                for fd in (self.fd, users_folder):
                    os.fsync(fd)
        self._read_bytes: dict[bytes, int] = {}  # by writer

    def close(self) -> None:
        os.close(self.fd)

    def at(self, *names: bytes) -> bytes:
        return b"/".join((b"/proc/self/fd/%d" % self.fd, *names))

    @property
    def id(self) -> str:
        with suppress(FileNotFoundError):
            return os.readlink("id", dir_fd=self.fd)
        return ""

    @property
    def is_registered(self) -> bool:
        return os.path.exists(self.at(b"registered"))

    def mark_registered(self) -> None:
        os.close(os.open(self.at(b"registered"), os.O_WRONLY | os.O_CREAT, 0o600))

    def lock(self) -> None:
        """Keep out another undo until this folder is closed. Raise BlockingIOError if one is under way."""
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:  # NFS cannot lock a folder for other hosts. The balancer orders one undo at a time anyway.
            return

    def marks(self, suffix: bytes | None = None) -> list[int]:
        """Return the marks of the intervals, or of the folders with a suffix, in ascending order."""
        found = map(_NAME.fullmatch, os.listdir(self.at()))
        return sorted(int(match[1]) for match in found if match and match[2] == suffix)

    def make_interval(self, mark: int) -> None:
        os.makedirs(self.at(b"%d" % mark, KEPT_FILES), 0o700, exist_ok=True)
        os.fsync(self.fd)

    def new_entries(self, mark: int) -> list[tuple[bytes, int, entries.Entry]]:
        """Return an interval's unread entries in order, each with its writer and serial number."""
        found = []
        for name in os.listdir(self.at(interval := b"%d" % mark)):
            writer = interval + b"/" + name.removesuffix(LOG_SUFFIX)
            if name.endswith(LOG_SUFFIX) and (offset := self._read_bytes.get(writer, 0)) >= 0:
                with open(self.at(interval, name), "rb", buffering=0) as file:  # On NFS, only opening shows the size.
                    file.seek(offset)
                    for serial, entry, self._read_bytes[writer] in entries.parse(file.read(), offset):
                        found.append((writer, serial, entry))
                    if self._read_bytes.get(writer, 0) > offset:  # The caller relies on entries that may be very new.
                        os.fdatasync(file.fileno())
        return sorted(found, key=lambda one: one[1])

    def skip(self, writer: bytes) -> None:
        """Never read this writer's entries, because they are the caller's own."""
        self._read_bytes[writer] = -1

    def kept_links(self) -> Counter[int]:
        """Return how many links the log has to each file, by inode number."""
        return Counter(int(name) for _, name in self.kept_files() if name.isdigit())

    def kept_files(self) -> Iterator[tuple[int, bytes]]:
        for mark in self.marks():
            with suppress(FileNotFoundError):  # Another writer has just removed the interval.
                yield from ((mark, name) for name in os.listdir(self.at(b"%d" % mark, KEPT_FILES)))

    def size_before(self, mark: int) -> int:
        """Return the space that the intervals before a mark take. A file that the job still has does not count."""
        total, links = 0, self.kept_links()
        for earlier in (b"%d" % one for one in self.marks() if one < mark):
            for folder, _, names in os.walk(self.at(earlier)):
                for name in names:
                    with suppress(FileNotFoundError):
                        status = os.lstat(os.path.join(folder, name))
                        total += 512 * status.st_blocks * (status.st_nlink <= max(1, links[status.st_ino]))
        return total

    def give_up(self, mark: int, cause: str) -> None:
        """Declare an interval incomplete, and free the space of all up to it. A rename works even on a full disk."""
        name, earlier = b"%d%s" % (mark, INCOMPLETE), [one for one in self.marks() if one <= mark]
        if not os.path.exists(self.at(name)):
            os.rename(self.at(b"%d" % earlier[-1]), self.at(name)) if earlier else os.mkdir(self.at(name), 0o700)
        os.fsync(self.fd)
        for suffix in (b"", INCOMPLETE):
            for one in self.marks(suffix or None):
                if one <= mark and (other := b"%d%s" % (one, suffix)) != name:
                    shutil.rmtree(self.at(other), ignore_errors=True)
        with suppress(OSError):
            for entry in list(os.scandir(self.at(name))):
                shutil.rmtree(entry.path, ignore_errors=True) if entry.is_dir() else os.unlink(entry.path)
            with open(self.at(name, b"cause"), "w", errors="replace") as file:
                file.write(cause)

    def cause(self, mark: int) -> str:
        with suppress(OSError), open(self.at(b"%d%s" % (mark, INCOMPLETE), b"cause"), errors="replace") as file:
            return file.read(1000) or "Its disk was full."
        return "Its disk was full."

    def drop_from(self, mark: int) -> None:
        """Delete the intervals from a mark on. After a crash, `finish_dropping` does the rest."""
        os.makedirs(self.at(b"%d%s" % (mark, UNDONE)), 0o700, exist_ok=True)
        os.fsync(self.fd)
        self.finish_dropping()

    def finish_dropping(self) -> None:
        for mark in self.marks(UNDONE):
            undone = b"%d%s" % (mark, UNDONE)
            for suffix in (b"", INCOMPLETE):
                for name in (b"%d%s" % (one, suffix) for one in self.marks(suffix or None) if one >= mark):
                    os.rename(self.at(name), self.at(undone, name))
            # On NFS, a file that a server still has open cannot be deleted yet.
            os.rename(self.at(undone), trash := self.at(b"trash-" + os.urandom(6).hex().encode()))
            os.fsync(self.fd)
            shutil.rmtree(trash, ignore_errors=True)

    def remove(self, *, but_taken: bool) -> None:
        """Delete the log. The job can nest what was taken away deeper than Python can recurse, so `rm` does this."""
        names = [name for name in os.listdir(self.at()) if not (but_taken and name == TAKEN)]
        if names:
            remove = [b"/bin/rm", b"-rf", b"--one-file-system", b"--", *names]
            subprocess.run(remove, cwd=self.at(), pass_fds=[self.fd], check=False, capture_output=True)
        with suppress(OSError):
            os.rmdir(self.path)
            os.rmdir(os.path.dirname(self.path))
