"""Makes a copy's SysV objects again after CRIU has, so that they name the creators and users that they named before.

Each function works in the IPC namespace that its caller is in, while no process of the copy uses the objects.
"""

import ctypes
import errno
import mmap
import os
import struct
from collections.abc import Callable
from pathlib import Path

from sojourn.system.libc import checked, libc
from sojourn.text import MIB
from sojourn_migrator.linux import syscalls
from sojourn_migrator.supplements.ipc import objects
from sojourn_migrator.supplements.ipc.objects import IPC_NOWAIT, MessageQueue, Object, Segment, SemaphoreSet

MAX_MESSAGE_BYTES = 8192  # CRIU restores none that is larger
_IPC_RMID, _IPC_SET, _IPC_STAT, _SETVAL = 0, 1, 2, 16
_IPC_CREAT, _IPC_EXCL = 0o1000, 0o2000
_TYPE = struct.Struct("l")  # before the text of a message
_OWNER, _OWNER_AT = struct.Struct("II"), 4  # in the status of every kind of object
_LIMIT, _LIMIT_AT = struct.Struct("L"), 88  # msg_qbytes, on 64-bit systems
_COPY_BYTES = 16 * MIB


def _control(one: Object, command: int, status: "ctypes.Array[ctypes.c_char] | None" = None) -> None:
    if isinstance(one, SemaphoreSet):
        checked(libc.semctl(one.id, 0, command, status), "semctl")
    else:
        checked((libc.shmctl if isinstance(one, Segment) else libc.msgctl)(one.id, command, status), "an IPC call")


def _status(one: Object) -> "ctypes.Array[ctypes.c_char]":
    _control(one, _IPC_STAT, status := ctypes.create_string_buffer(256))
    return status


def remove(one: Object) -> None:
    _control(one, _IPC_RMID)


def _replace(one: Object, kind: str, create: Callable[[int], int]) -> None:
    remove(one)
    Path(f"/proc/sys/kernel/{kind}_next_id").write_text(str(one.id))
    os.setegid(one.creator_gid)
    os.seteuid(one.creator_uid)
    try:
        if checked(create(one.mode & 0o777 | _IPC_CREAT | _IPC_EXCL), f"{kind}get") != one.id:
            raise OSError(errno.EEXIST, f"The id {one.id} is taken")
    finally:
        os.seteuid(0)
        os.setegid(0)
    _OWNER.pack_into(status := _status(one), _OWNER_AT, one.uid, one.gid)
    _control(one, _IPC_SET, status)


def semaphore_set(one: SemaphoreSet) -> None:
    _replace(one, "sem", lambda flags: libc.semget(one.key, one.count, flags))


def set_value(one: SemaphoreSet, number: int, value: int) -> None:
    checked(libc.semctl(one.id, number, _SETVAL, value), "semctl")
    if one.operated:
        operate(one.id, number, value)


def operate(set_id: int, number: int, value: int) -> None:
    """Leaves the value as it is."""
    checked(libc.semop(set_id, *objects.packed([(number, -value, 0), (number, value, 0)])), "semop")


def message_queue(one: MessageQueue) -> None:
    _replace(one, "msg", lambda flags: libc.msgget(one.key, flags))


def take_messages(one: MessageQueue) -> list[bytes]:
    """Each begins with its type."""
    buffer, taken = ctypes.create_string_buffer(_TYPE.size + MAX_MESSAGE_BYTES), []
    while (size := libc.msgrcv(one.id, buffer, MAX_MESSAGE_BYTES, ctypes.c_long(0), IPC_NOWAIT)) >= 0:
        taken.append(ctypes.string_at(buffer, _TYPE.size + size))
    if ctypes.get_errno() != errno.ENOMSG:
        checked(size, "msgrcv")
    return taken


def send(one: MessageQueue, messages: list[bytes]) -> None:
    for message in messages:
        checked(libc.msgsnd(one.id, message, len(message) - _TYPE.size, IPC_NOWAIT), "msgsnd")


def send_empty(one: MessageQueue) -> None:
    send(one, [_TYPE.pack(1)])


def limit_of(one: MessageQueue) -> int:
    return int(_LIMIT.unpack_from(_status(one), _LIMIT_AT)[0])


def set_limit(one: MessageQueue, limit_bytes: int) -> None:
    _LIMIT.pack_into(status := _status(one), _LIMIT_AT, limit_bytes)
    _control(one, _IPC_SET, status)


def visit(one: Segment) -> None:
    libc.shmdt(ctypes.c_void_p(checked(libc.shmat(one.id, None, objects.SHM_RDONLY), "shmat")))


def _open(one: Segment) -> int | None:
    """The file behind a segment, which outlives the segment while it is open. None if it is of huge pages."""
    start = checked(libc.shmat(one.id, None, 0), "shmat")
    try:
        link = f"/proc/self/map_files/{start:x}-{start + one.size + -one.size % mmap.PAGESIZE:x}"
        return os.open(link, os.O_RDWR) if os.path.exists(link) and os.statvfs(link).f_bsize == mmap.PAGESIZE else None
    finally:
        libc.shmdt(ctypes.c_void_p(start))


def segment(one: Segment) -> None:
    """The old pages are freed as they are copied. Huge pages cannot be written so, and stay in CRIU's segment."""
    if (old := _open(one)) is None:
        return
    _replace(one, "shm", lambda flags: libc.shmget(one.key, ctypes.c_size_t(one.size), flags))
    new = _open(one)
    assert new is not None
    for start, end in list(syscalls.extents(old, one.size)):
        at = os.lseek(new, start, os.SEEK_SET)
        while at < end:
            at += os.sendfile(new, old, at, min(end - at, _COPY_BYTES))
            syscalls.punch_hole(old, start, at - start)
    os.close(old)
    os.close(new)
