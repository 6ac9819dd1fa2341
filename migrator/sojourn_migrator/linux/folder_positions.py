"""Reads a folder from a position in its listing. Only getdents64 gives and takes such positions."""

import ctypes
import os
import struct

from sojourn.system.libc import checked, libc

END_POSITION = (1 << 63) - 1  # ext4 gives this after the last entry, whatever is added later.
_DIRENT = struct.Struct("QqHB")  # inode, the next position, the record's length, type
_records = ctypes.create_string_buffer(64 << 10)


def read_entries(fd: int, position: int, enough: float) -> list[tuple[bytes, int, int, int]]:
    """Return the name, inode, type and next position of each entry, until there are enough or the folder ends."""
    os.lseek(fd, position, os.SEEK_SET)
    entries = list[tuple[bytes, int, int, int]]()
    while len(entries) < enough and (size := checked(libc.getdents64(fd, _records, len(_records)))):
        records, at = _records.raw, 0
        while at < size:
            inode, following, length, kind = _DIRENT.unpack_from(records, at)
            entries.append((records[at + _DIRENT.size : records.index(0, at + _DIRENT.size)], inode, kind, following))
            at += length
    return entries
