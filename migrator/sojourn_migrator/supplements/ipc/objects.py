"""Lists the SysV objects of the IPC namespace that the calling thread is in, and makes the calls that act on them."""

import ctypes
import struct
from collections.abc import Iterable

from sojourn.model.record import Record
from sojourn.system.libc import checked, libc
from sojourn.system.procfs import read

IPC_NOWAIT, SEM_UNDO, SHM_RDONLY = 0o4000, 0x1000, 0o10000
_GETPID, _GETALL = 11, 13
_OPERATION = struct.Struct("Hhh")
Operation = tuple[int, int, int]  # a semaphore's number, the change, and flags


class Object(Record, frozen=True):
    id: int
    key: int
    mode: int
    uid: int
    gid: int
    creator_uid: int
    creator_gid: int
    active_at: int  # the last time that the kernel has noted, in seconds of the wall clock


class SemaphoreSet(Object, frozen=True):
    count: int
    operated: bool  # programs take a sem_otime other than 0 to mean that the set has been initialised


class MessageQueue(Object, frozen=True):
    used_bytes: int
    last_sender: int
    last_receiver: int


class Segment(Object, frozen=True):
    size: int
    creator: int
    last_user: int
    attachments: int


def _rows(kind: str) -> list[list[int]]:
    """The first columns of each are the key, the id and the mode."""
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


def segments() -> list[Segment]:
    return [
        Segment(number, key, mode, uid, gid, cuid, cgid, max(times[:3]), size, creator, user, attachments)
        for number, key, mode, size, creator, user, attachments, uid, gid, cuid, cgid, *times in _rows("shm")
    ]


def values(semaphores: SemaphoreSet) -> list[int]:
    found = (ctypes.c_ushort * semaphores.count)()
    checked(libc.semctl(semaphores.id, 0, _GETALL, found), "semctl")
    return list(found)


def last_users(semaphores: SemaphoreSet) -> list[int]:
    return [checked(libc.semctl(semaphores.id, number, _GETPID), "semctl") for number in range(semaphores.count)]


def packed(operations: Iterable[Operation]) -> tuple[bytes, int]:
    """The last two arguments of semop. None of the operations ever waits."""
    data = b"".join(_OPERATION.pack(number, change, flags | IPC_NOWAIT) for number, change, flags in operations)
    return data, len(data) // _OPERATION.size


def setting(name: str) -> int:
    return int(read(f"/proc/sys/kernel/{name}"))
