"""A file that was made with O_TMPFILE can be given its name later, and is still one file for all that have it open."""

import fcntl
import mmap
import os
import tempfile
from pathlib import Path

from case import checked, disturbed, expect, libc

AT_FDCWD, AT_SYMLINK_FOLLOW, FAR = -100, 0x400, 1 << 24


def made(folder, flags, size):
    fd = os.open(folder, os.O_TMPFILE | os.O_RDWR | flags, 0o640)
    os.write(fd, b"first")
    os.ftruncate(fd, size)
    fcntl.flock(fd, fcntl.LOCK_EX)
    return Path(folder, "result"), fd, os.open(f"/proc/self/fd/{fd}", os.O_RDONLY), mmap.mmap(fd, 5)


def state(fd):
    status = os.fstat(fd)
    return fcntl.fcntl(fd, fcntl.F_GETFL), os.lseek(fd, 0, os.SEEK_CUR), status.st_mode, status.st_size, status.st_uid


files = [made(tempfile.mkdtemp(), os.O_APPEND, 5), made(tempfile.mkdtemp(dir="/dev/shm"), 0, FAR)]
os.pwrite(files[1][1], b"last", FAR - 100)
before = [(state(fd), os.pread(fd, FAR, 1)) for _, fd, _, _ in files]
os.write(homeless := os.open(gone := tempfile.mkdtemp(), os.O_TMPFILE | os.O_RDWR), b"kept")
os.rmdir(gone)
os.write(outside := os.open(".", os.O_TMPFILE | os.O_RDWR | os.O_EXCL), b"kept")

disturbed()

expect([os.pread(fd, 9, 0) for fd in (homeless, outside)], [b"kept", b"kept"])
for (path, fd, reader, mapped), (usual, rest) in zip(files, before, strict=True):
    expect(state(fd), usual)
    mapped[:1] = b"F"
    expect(os.read(reader, 5), b"First")
    checked(libc.linkat(AT_FDCWD, b"/proc/self/fd/%d" % fd, AT_FDCWD, bytes(path), AT_SYMLINK_FOLLOW))
    expect(path.read_bytes() == b"F" + rest, True)
