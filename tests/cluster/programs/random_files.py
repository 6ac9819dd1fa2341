"""random_files.py SEED FOLDER CONTROL [RECORD]: does seeded random file operations in FOLDER, and prints each result.

The program goes on until CONTROL.stop exists. While CONTROL.yield exists, it lets go of whatever rules a move out. Each
line says what it closed, so with RECORD, the output of an earlier run, a twin takes exactly the same steps.
"""

import ctypes
import errno
import fcntl
import itertools
import json
import mmap
import os
import random
import stat
import struct
import sys
import time
import zlib
from contextlib import suppress

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
FOLDERS = ("", "", "", "p/", "p/", "q/", "p/q/", "q/p/")
NAMES = ("a", "b", "c", "d", "é \n", "x" * 245)  # CRIU adds " (deleted)" to a name, and needs room for that.
SIZES = (1, 7, 100, 4095, 4096, 4097, 20_000, 140_000, 1_200_000)
MANY = [f"{number:04}-{'n' * (number % 90)}" for number in range(1200)]
LOCK = struct.Struct("hhqqi4x")
SET_TIMES_END_NS = 10**18  # The times that the program sets are earlier than this, and the present is later.
MAX_OPEN, MAX_MAPPINGS = 10, 3
STEPS = []


def step(weight):
    return lambda method: STEPS.extend([method] * weight) or method


def checked(result):
    if result == -1:
        raise OSError(ctypes.get_errno(), "")
    return result


def identity(status):
    """An overlay numbers its folders apart from its files. Device numbers change in a move."""
    return stat.S_ISDIR(status.st_mode), status.st_ino


def digest(data):
    return len(data), zlib.crc32(data)


class Files:
    def __init__(self, seed, top):
        self.dice, self.top = random.Random(seed), top
        self.fds, self.mappings, self.listing, self.listed = [], [], None, []
        self.exclusive = set()  # the descriptors that may have an exclusive lock
        # Twins have different inode numbers, so each file is known by the order of its creation.
        self.serials, self.serial = {}, itertools.count()
        # The kernel updates a mapped file's time and holes at moments of its own choice.
        self.once_mapped = set()
        self.once_allocated = set()  # Reserved space counts as data only while it is in the page cache.
        for folder in ("", "many", "tree", "tree/p", "tree/q", "tree/p/q"):
            os.mkdir(f"{top}/{folder}")
            self.note_new(f"{top}/{folder}")
        for name in MANY:
            os.mknod(f"{top}/many/{name}")
        os.chdir(f"{top}/tree")

    def note_new(self, file):
        self.serials[identity((os.fstat if isinstance(file, int) else os.lstat)(file))] = next(self.serial)

    def path(self, names=NAMES):
        dice = self.dice
        name = dice.choice(("p", "q", "y" * 256, "a/a")) if dice.random() < 0.04 else dice.choice(names)
        return name if dice.random() < 0.3 else f"{self.top}/tree/{dice.choice(FOLDERS)}{name}"

    def folder(self):
        return self.path(("p", "q"))

    def fd(self):
        return self.dice.choice(self.fds) if self.fds else 999

    def data(self):
        return self.dice.randbytes(self.dice.choice(SIZES[: self.dice.choice((4, 7, 7, 9))]))

    def offset(self):
        return self.dice.randrange(self.dice.choice(SIZES))

    def describe(self, status):
        # A move makes a deleted file anew on another file system, with another inode number and coarser times.
        if not status.st_nlink:
            return oct(status.st_mode), status.st_size
        serial = self.serials.get(identity(status), "an unknown inode")
        if stat.S_ISDIR(status.st_mode):
            return serial, oct(status.st_mode), status.st_nlink
        was_set = status.st_mtime_ns < SET_TIMES_END_NS and serial not in self.once_mapped
        return serial, oct(status.st_mode), status.st_nlink, status.st_size, was_set and status.st_mtime_ns

    def named_fd(self):
        """Return a descriptor of a file that has not been deleted."""
        return fd if os.fstat(fd := self.fd()).st_nlink else 999

    def obstacles(self):
        """List the files with exclusive locks, and those that live on under another name than they were opened by.

        A twin cannot work this out for itself, since /proc can call a served file deleted that is not (docs/files.md).
        """
        unlinked = (fd for fd in self.fds if os.readlink(f"/proc/self/fd/{fd}").endswith(" (deleted)"))
        return sorted(self.exclusive | {fd for fd in unlinked if os.fstat(fd).st_nlink})

    def let_go(self, fds):
        for fd in fds:
            self.close(fd)
        if os.readlink("/proc/self/cwd").endswith(" (deleted)"):
            os.chdir(f"{self.top}/tree")

    @step(14)
    def open(self):
        dice, path = self.dice, self.path()
        flags = dice.choice((os.O_RDONLY, os.O_WRONLY, os.O_RDWR, os.O_RDWR, os.O_RDWR))
        for flag, chance in (os.O_CREAT, 0.7), (os.O_EXCL, 0.1), (os.O_APPEND, 0.2), (os.O_NOFOLLOW, 0.1):
            flags |= flag * (dice.random() < chance)
        flags |= dice.choice((0, 0, 0, 0, os.O_TRUNC, os.O_SYNC)) if flags & os.O_ACCMODE else 0
        if len(self.fds) == MAX_OPEN:
            self.close()
        is_new = not os.path.exists(path)
        os.umask(dice.choice((0, 0o022, 0o077)))
        fd = os.open(path, flags, 0o666)
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            return os.close(fd)
        self.fds.append(fd)
        if is_new:
            self.note_new(fd)
        return fd, self.describe(os.fstat(fd))

    @step(2)
    def close(self, fd=None):
        fd = fd or self.fd()
        for mapping in [one for one in self.mappings if one[0] == fd]:
            self.unmap(mapping)
        os.close(fd)
        self.fds.remove(fd)
        self.exclusive.discard(fd)

    @step(8)
    def write(self):
        return os.write(fd := self.fd(), self.data()), os.lseek(fd, 0, os.SEEK_CUR)

    @step(5)
    def write_at(self):
        return os.pwrite(self.fd(), self.data(), self.offset())

    @step(4)
    def read(self):
        return digest(os.read(self.fd(), self.offset()))

    @step(6)
    def read_all(self):
        return digest(os.pread(self.fd(), 8 << 20, 0))

    @step(5)
    def read_by_name(self):
        with open(self.path(), "rb") as file:
            return digest(file.read())

    @step(2)
    def seek(self):
        return os.lseek(self.fd(), self.offset() - 50, self.dice.choice((os.SEEK_SET, os.SEEK_CUR, os.SEEK_END)))

    @step(3)
    def truncate(self):
        os.truncate(self.fd() if self.dice.random() < 0.6 else self.path(), self.offset())

    @step(3)
    def allocate(self):
        mode = self.dice.choice((0, 1, 3, 3))  # grow, keep the size, or punch a hole
        checked(libc.fallocate(fd := self.fd(), mode, ctypes.c_int64(self.offset()), ctypes.c_int64(self.offset())))
        if mode != 3 and (status := os.fstat(fd)).st_nlink:
            self.once_allocated.add(self.serials[identity(status)])

    @step(4)
    def copy_sparsely(self):
        """Read only what SEEK_DATA and SEEK_HOLE call data, as `cp` does."""
        fd, extents, end = self.fd(), [], 0
        status, position = os.fstat(fd), os.lseek(fd, 0, os.SEEK_CUR)
        copy = bytearray(status.st_size)
        try:
            while True:
                end = os.lseek(fd, start := os.lseek(fd, end, os.SEEK_DATA), os.SEEK_HOLE)
                copy[start:end] = os.pread(fd, end - start, start) if self.is_readable(fd) else copy[start:end]
                extents.append((start, end))
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
        os.lseek(fd, position, os.SEEK_SET)
        is_exact = status.st_nlink and self.serials[identity(status)] not in self.once_mapped | self.once_allocated
        # CRIU maps the first page of each open file to look for a build id, and tmpfs then counts that page as data.
        return digest(copy), is_exact and [(max(start, 4096), end) for start, end in extents if end > 4096]

    @staticmethod
    def is_readable(fd):
        return fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY

    @step(2)
    def copy_range(self):
        source, target, count, done = self.named_fd(), self.named_fd(), self.offset(), 0
        if os.path.sameopenfile(source, target):
            return None
        while done < count and (copied := os.copy_file_range(source, target, count - done, done, done)):
            done += copied
        return done

    @step(2)
    def sync(self):
        self.dice.choice((os.fsync, os.fdatasync))(self.fd())

    @step(6)
    def status(self):
        return self.describe(os.fstat(self.fd()))

    @step(6)
    def status_by_name(self):
        return self.describe(self.dice.choice((os.stat, os.lstat))(self.path()))

    @step(1)
    def access(self):
        return os.access(self.path(), self.dice.randrange(8))

    @step(4)
    def rename(self):
        pick = self.folder if self.dice.random() < 0.3 else self.path
        flags = self.dice.choice((0, 0, 0, 1, 2, 2))  # replace, do not replace, or exchange
        checked(libc.renameat2(-100, os.fsencode(pick()), -100, os.fsencode(pick()), flags))

    @step(3)
    def link(self):
        os.link(self.path(), self.path(), follow_symlinks=False)

    @step(1)
    def symlink(self):
        os.symlink(self.dice.choice((*NAMES[:4], "p", "p/a", "nowhere/a")), path := self.path())
        self.note_new(path)
        return os.readlink(path)

    @step(1)
    def read_link(self):
        return os.readlink(self.path())

    @step(4)
    def unlink(self):
        os.unlink(self.path())

    @step(3)
    def make_folder(self):
        os.mkdir(path := self.folder())
        self.note_new(path)

    @step(1)
    def remove_folder(self):
        os.rmdir(self.folder())

    @step(2)
    def change_folder(self):
        with suppress(FileNotFoundError, NotADirectoryError):
            os.chdir(self.folder() if self.dice.random() < 0.7 else f"{self.top}/tree")
        return os.getcwd().removeprefix(self.top), self.describe(os.stat("."))

    @step(2)
    def change_mode(self):
        """Take rights away only for a moment, since a task that could not open its own files again may not move."""
        path = self.path()
        if stat.S_ISREG(os.stat(path).st_mode):
            os.chmod(path, self.dice.choice((0, 0o400, 0o200)))
            rights = os.access(path, os.R_OK), os.access(path, os.W_OK)
            os.chmod(path, 0o600 | self.dice.randrange(0o200))
            return rights
        return None

    @step(1)
    def change_owner(self):
        os.chown(self.path(), self.dice.choice((-1, 0, os.getuid())), self.dice.choice((-1, 0, os.getgid())))

    @step(3)
    def set_times(self):
        times = self.dice.randrange(SET_TIMES_END_NS), self.dice.randrange(-(10**17), SET_TIMES_END_NS)
        if self.dice.random() < 0.5:
            os.utime(self.fd(), ns=times)
        else:
            os.utime(self.path(), ns=times, follow_symlinks=False)

    @step(5)
    def attributes(self):
        dice = self.dice
        file, name = self.named_fd() if dice.random() < 0.5 else self.path(), f"user.{dice.choice('ab')}"
        if (kind := dice.randrange(5)) < 2:
            return os.setxattr(file, name, dice.randbytes(dice.choice((0, 5, 300))), dice.randrange(3))
        if kind == 2:
            return os.removexattr(file, name)
        return sorted(os.listxattr(file)), digest(os.getxattr(file, name))

    @step(3)
    def map(self):
        status = os.fstat(fd := self.named_fd())
        if len(self.mappings) == MAX_MAPPINGS:
            self.unmap(self.mappings[0])
        rights = mmap.PROT_READ | mmap.PROT_WRITE
        address = libc.mmap(None, ctypes.c_size_t(status.st_size), rights, mmap.MAP_SHARED, fd, ctypes.c_int64(0))
        checked(ctypes.c_long(address).value)
        self.once_mapped.add(self.serials[identity(status)])
        self.mappings.append((fd, address, status.st_size))

    def unmap(self, mapping):
        self.mappings.remove(mapping)
        checked(libc.munmap(ctypes.c_void_p(mapping[1]), ctypes.c_size_t(mapping[2])))

    @step(10)
    def use_mapping(self):
        if not self.mappings:
            return None
        fd, address, size = self.dice.choice(self.mappings)
        if not (size := min(size, os.fstat(fd).st_size)):
            return None
        before, start = digest(ctypes.string_at(address, size)), self.dice.randrange(size)
        ctypes.memmove(address + start, data := self.data()[: size - start], len(data))
        if self.dice.random() < 0.1:
            checked(libc.msync(ctypes.c_void_p(address), ctypes.c_size_t(size), 4))
        return before

    @step(5)
    def lock(self):
        dice, fd = self.dice, self.named_fd()
        kind = dice.choice((fcntl.F_RDLCK, fcntl.F_RDLCK, fcntl.F_WRLCK, fcntl.F_UNLCK))
        if kind == fcntl.F_WRLCK and fd in self.fds:
            self.exclusive.add(fd)
        if (command := dice.choice((None, fcntl.F_SETLK, fcntl.F_OFD_SETLK))) is None:
            operation = {fcntl.F_RDLCK: fcntl.LOCK_SH, fcntl.F_WRLCK: fcntl.LOCK_EX}.get(kind, fcntl.LOCK_UN)
            fcntl.flock(fd, operation | fcntl.LOCK_NB)
        else:
            fcntl.fcntl(fd, command, LOCK.pack(kind, os.SEEK_SET, dice.randrange(8), dice.randrange(4), 0))
        return fd, command, kind

    @step(4)
    def find_locks(self):
        fd, command = self.named_fd(), self.dice.choice((fcntl.F_GETLK, fcntl.F_OFD_GETLK))
        queries = (LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, 1, 0) for start in range(12))
        return fd, command, [LOCK.unpack(fcntl.fcntl(fd, command, query))[0] for query in queries]

    @step(2)
    def list_folder(self):
        with os.scandir(self.dice.choice((".", f"{self.top}/tree", self.folder()))) as entries:
            return sorted((entry.name[:9], entry.is_dir(follow_symlinks=False)) for entry in entries)

    @step(3)
    def list_further(self):
        self.listing = self.listing or os.scandir(f"{self.top}/many")
        self.listed += (some := [entry.name for entry in itertools.islice(self.listing, 40)])
        if some:
            return len(self.listed)
        listed, self.listing, self.listed = self.listed, None, []
        return sorted(listed) == MANY


def main(seed, top, control, record=None):
    files = Files(int(seed), top)

    def take_step():
        method = files.dice.choice(STEPS)
        try:
            return f"{method.__name__} {method(files)!a}"
        except OSError as error:
            return f"{method.__name__} {errno.errorcode[error.errno]}"

    def finish_step(outcome, to_close):
        if to_close is not None:
            files.let_go(to_close)
        print(json.dumps(to_close), outcome, sep="\t", flush=True)

    if record:
        with open(record) as lines:
            closings = [json.loads(line.partition("\t")[0]) for line in lines]
        for to_close in closings:
            finish_step(take_step(), to_close)
    else:
        while not os.path.exists(f"{control}.stop"):
            time.sleep(0.002)
            finish_step(take_step(), files.obstacles() if os.path.exists(f"{control}.yield") else None)


main(*sys.argv[1:])
