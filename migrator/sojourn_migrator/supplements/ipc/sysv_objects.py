"""Lists and reads the SysV objects of the IPC namespace that the calling thread is in."""

import ctypes
import struct
from collections.abc import Iterable

from sojourn.model.record import Record
from sojourn.system.libc import checked, libc
from sojourn.system.procfs import read

IPC_NOWAIT, SEM_UNDO, SHM_RDONLY = 0o4000, 0x1000, 0o10000
_GETPID, _GETALL = 11, 13
_OPERATION = struct.Struct("Hhh")
SemOperation = tuple[int, int, int]  # a semaphore's number, the change, and flags


class IpcObject(Record, frozen=True):
    """Records the id, key and permissions that every SysV object has."""

    id: int
    key: int
    mode: int
    uid: int
    gid: int
    creator_uid: int
    creator_gid: int
    active_at: int  # the latest of the object's time stamps, in seconds of the wall clock


class SemaphoreSet(IpcObject, frozen=True):
    """Describes a SysV semaphore set."""

    count: int
    # Whether sem_otime is other than 0, which programs take to mean that the set has been initialised.
    operated: bool


class MessageQueue(IpcObject, frozen=True):
    """Describes a SysV message queue, with the PIDs of its last sender and receiver."""

    used_bytes: int
    last_sender: int
    last_receiver: int


class ShmSegment(IpcObject, frozen=True):
    """Describes a SysV shared memory segment, with the PIDs of its creator and last user."""

    size: int
    creator: int
    last_user: int
    attachments: int


def _rows(kind: str) -> list[list[int]]:
    """Return the rows of a table in /proc/sysvipc. Each begins with the id, the key and the mode."""
    rows = (line.split() for line in read(f"/proc/sysvipc/{kind}").splitlines()[1:])
    return [[int(row[1]), int(row[0]), int(row[2], 8), *map(int, row[3:])] for row in rows]


def semaphore_sets() -> list[SemaphoreSet]:
    return [
        SemaphoreSet(number, key, mode, uid, gid, cuid, cgid, max(otime, ctime), count, bool(otime))
        for number, key, mode, count, uid, gid, cuid, cgid, otime, ctime, *_ in _rows("sem")
    ]


def message_queues() -> list[MessageQueue]:
    return [
        MessageQueue(number, key, mode, uid, gid, cuid, cgid, max(times[:3]), used, sender, receiver)
        for number, key, mode, used, _, sender, receiver, uid, gid, cuid, cgid, *times in _rows("msg")
    ]


def segments() -> list[ShmSegment]:
    return [
        ShmSegment(number, key, mode, uid, gid, cuid, cgid, max(times[:3]), size, creator, user, attachments)
        for number, key, mode, size, creator, user, attachments, uid, gid, cuid, cgid, *times in _rows("shm")
    ]


def values(semaphores: SemaphoreSet) -> list[int]:
    array = (ctypes.c_ushort * semaphores.count)()
    checked(libc.semctl(semaphores.id, 0, _GETALL, array), "semctl")
    return list(array)


def last_users(semaphores: SemaphoreSet) -> list[int]:
    return [checked(libc.semctl(semaphores.id, number, _GETPID), "semctl") for number in range(semaphores.count)]


def semop_args(operations: Iterable[SemOperation]) -> tuple[bytes, int]:
    """Return the last two arguments of semop. Every operation gets IPC_NOWAIT."""
    data = b"".join(_OPERATION.pack(number, change, flags | IPC_NOWAIT) for number, change, flags in operations)
    return data, len(data) // _OPERATION.size


def sysctl(name: str) -> int:
    return int(read(f"/proc/sys/kernel/{name}"))
