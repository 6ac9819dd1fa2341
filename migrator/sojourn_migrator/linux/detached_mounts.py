"""Makes mounts that are in no mount namespace. Each is reached through its descriptor, and ends when that is closed."""

import ctypes
import os
from collections.abc import Iterable

from sojourn.system.libc import syscall
from sojourn_migrator.linux import syscalls

READ_ONLY, NO_SUID, NO_DEV = 0x1, 0x2, 0x4
_CLOSE_ON_EXEC, _FROM_EMPTY_PATH = 0x1, 0x4
_SET_FLAG, _SET_STRING, _CREATE = 0, 1, 6
_TO_EMPTY_PATH, _CLONE, _NO_AUTOMOUNT, _RECURSIVE = 0x40, 0x1, 0x800, 0x8000
_EMPTY = ctypes.create_string_buffer(b"")


def create(kind: str, options: Iterable[str] = (), attributes: int = 0) -> int:
    """Mount a file system, and return an O_PATH descriptor of its root. An option is `name` or `name=value`."""
    name = ctypes.create_string_buffer(kind.encode())
    with syscalls.closing_fd(syscall("fsopen", ctypes.addressof(name), _CLOSE_ON_EXEC)) as context:
        for option in options:
            key, _, value = (ctypes.create_string_buffer(part.encode()) for part in option.partition("="))
            command, address = (_SET_STRING, ctypes.addressof(value)) if value.value else (_SET_FLAG, 0)
            syscall("fsconfig", context, command, ctypes.addressof(key), address, 0)
        syscall("fsconfig", context, _CREATE, 0, 0, 0)
        return syscall("fsmount", context, _CLOSE_ON_EXEC, attributes)


def attach(mount: int, target: str) -> None:
    """Put a detached mount on a folder in the caller's mount namespace."""
    path = ctypes.create_string_buffer(os.fsencode(target))
    syscall("move_mount", mount, ctypes.addressof(_EMPTY), syscalls.AT_FDCWD, ctypes.addressof(path), _FROM_EMPTY_PATH)


def attach_at(mount: int, target: int) -> None:
    """Put a detached mount on the file that a descriptor refers to."""
    empty = ctypes.addressof(_EMPTY)
    syscall("move_mount", mount, empty, target, empty, _FROM_EMPTY_PATH | _TO_EMPTY_PATH)


def clone(path: bytes, *, recursive: bool) -> int:
    """Return a detached bind mount of a path."""
    name, flags = ctypes.create_string_buffer(path), _CLONE | _NO_AUTOMOUNT | os.O_CLOEXEC | _RECURSIVE * recursive
    return syscall("open_tree", syscalls.AT_FDCWD, ctypes.addressof(name), flags)


def change(path: bytes, *, on: int = 0, off: int = 0, recursive: bool = False) -> None:
    """Set and clear attributes of the attached mount at a path."""
    name, attributes = ctypes.create_string_buffer(path), (ctypes.c_uint64 * 4)(on, off)
    flags, address = _NO_AUTOMOUNT | _RECURSIVE * recursive, ctypes.addressof(attributes)
    syscall("mount_setattr", syscalls.AT_FDCWD, ctypes.addressof(name), flags, address, ctypes.sizeof(attributes))
