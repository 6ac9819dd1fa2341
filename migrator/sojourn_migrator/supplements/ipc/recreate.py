"""Re-creates a copy's SysV objects after CRIU has restored them, so that they name their original creators and users.

Each function works in its caller's IPC namespace, while no process of the copy uses the objects.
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
from sojourn_migrator.supplements.ipc import sysv_objects
from sojourn_migrator.supplements.ipc.sysv_objects import IPC_NOWAIT, IpcObject, MessageQueue, SemaphoreSet, ShmSegment

MAX_MESSAGE_BYTES = 8192  # CRIU restores no larger message.
_IPC_RMID, _IPC_SET, _IPC_STAT, _SETVAL = 0, 1, 2, 16
_IPC_CREAT, _IPC_EXCL = 0o1000, 0o2000
_TYPE = struct.Struct("l")  # the type, which precedes the text of a message
_OWNER, _OWNER_AT = struct.Struct("II"), 4  # the uid and gid in the status of every kind of object
_LIMIT, _LIMIT_AT = struct.Struct("L"), 88  # msg_qbytes, on 64-bit systems
_COPY_BYTES = 16 * MIB


def _control(obj: IpcObject, command: int, status: "ctypes.Array[ctypes.c_char] | None" = None) -> None:
    if isinstance(obj, SemaphoreSet):
        checked(libc.semctl(obj.id, 0, command, status), "semctl")
    else:
        checked((libc.shmctl if isinstance(obj, ShmSegment) else libc.msgctl)(obj.id, command, status), "an IPC call")


def _status(obj: IpcObject) -> "ctypes.Array[ctypes.c_char]":
    _control(obj, _IPC_STAT, status := ctypes.create_string_buffer(256))
    return status


def remove(obj: IpcObject) -> None:
    _control(obj, _IPC_RMID)


def _replace(obj: IpcObject, kind: str, create: Callable[[int], int]) -> None:
    """Remove an object, and create it again with the same id, creator, owner and mode."""
    remove(obj)
    Path(f"/proc/sys/kernel/{kind}_next_id").write_text(str(obj.id))
    os.setegid(obj.creator_gid)
    os.seteuid(obj.creator_uid)
    try:
        if checked(create(obj.mode & 0o777 | _IPC_CREAT | _IPC_EXCL), f"{kind}get") != obj.id:
            raise OSError(errno.EEXIST, f"The id {obj.id} is taken")
    finally:
        os.seteuid(0)
        os.setegid(0)
    _OWNER.pack_into(status := _status(obj), _OWNER_AT, obj.uid, obj.gid)
    _control(obj, _IPC_SET, status)


def semaphore_set(semaphores: SemaphoreSet) -> None:
    _replace(semaphores, "sem", lambda flags: libc.semget(semaphores.key, semaphores.count, flags))


def set_value(semaphores: SemaphoreSet, number: int, value: int) -> None:
    checked(libc.semctl(semaphores.id, number, _SETVAL, value), "semctl")
    if semaphores.operated:
        touch_semaphore(semaphores.id, number, value)


def touch_semaphore(set_id: int, number: int, value: int) -> None:
    """Make a semop that leaves the value as it is, so that the kernel records the caller as the last user."""
    checked(libc.semop(set_id, *sysv_objects.semop_args([(number, -value, 0), (number, value, 0)])), "semop")


def message_queue(queue: MessageQueue) -> None:
    _replace(queue, "msg", lambda flags: libc.msgget(queue.key, flags))


def take_messages(queue: MessageQueue) -> list[bytes]:
    """Remove and return all of a queue's messages. Each begins with its type."""
    buffer, taken = ctypes.create_string_buffer(_TYPE.size + MAX_MESSAGE_BYTES), []
    while (size := libc.msgrcv(queue.id, buffer, MAX_MESSAGE_BYTES, ctypes.c_long(0), IPC_NOWAIT)) >= 0:
        taken.append(ctypes.string_at(buffer, _TYPE.size + size))
    if ctypes.get_errno() != errno.ENOMSG:
        checked(size, "msgrcv")
    return taken


def send(queue: MessageQueue, messages: list[bytes]) -> None:
    for message in messages:
        checked(libc.msgsnd(queue.id, message, len(message) - _TYPE.size, IPC_NOWAIT), "msgsnd")


def send_empty(queue: MessageQueue) -> None:
    send(queue, [_TYPE.pack(1)])


def limit_of(queue: MessageQueue) -> int:
    return int(_LIMIT.unpack_from(_status(queue), _LIMIT_AT)[0])


def set_limit(queue: MessageQueue, limit_bytes: int) -> None:
    _LIMIT.pack_into(status := _status(queue), _LIMIT_AT, limit_bytes)
    _control(queue, _IPC_SET, status)


def touch_segment(shm: ShmSegment) -> None:
    """Attach and detach a segment, so that the kernel records the caller as its last user."""
    libc.shmdt(ctypes.c_void_p(checked(libc.shmat(shm.id, None, sysv_objects.SHM_RDONLY), "shmat")))


def _open(shm: ShmSegment) -> int | None:
    """Open the file behind a segment, which outlives the segment while it is open. Return None for huge pages."""
    start = checked(libc.shmat(shm.id, None, 0), "shmat")
    try:
        link = f"/proc/self/map_files/{start:x}-{start + shm.size + -shm.size % mmap.PAGESIZE:x}"
        return os.open(link, os.O_RDWR) if os.path.exists(link) and os.statvfs(link).f_bsize == mmap.PAGESIZE else None
    finally:
        libc.shmdt(ctypes.c_void_p(start))


def segment(shm: ShmSegment) -> None:
    """Re-create a segment and copy its content, freeing the old pages as they are copied.

    Huge pages cannot be written in this way, so such a segment stays as CRIU restored it.
    """
    if (old := _open(shm)) is None:
        return
    _replace(shm, "shm", lambda flags: libc.shmget(shm.key, ctypes.c_size_t(shm.size), flags))
    new = _open(shm)
    assert new is not None
    for start, end in list(syscalls.extents(old, shm.size)):
        at = os.lseek(new, start, os.SEEK_SET)
        while at < end:
            at += os.sendfile(new, old, at, min(end - at, _COPY_BYTES))
            syscalls.punch_hole(old, start, at - start)
    os.close(old)
    os.close(new)
