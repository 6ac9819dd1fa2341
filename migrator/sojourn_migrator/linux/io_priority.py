"""A thread's I/O priority, and how it is kept while its host has lowered it to the idle class.

The kernel stores 13 bits beside the class, and gives the highest two no meaning. A lowered thread keeps its former
class in those two bits. So its children inherit that class, and a restart of the migrator does not lose it.
"""

from sojourn.system.libc import syscall

_OF_ONE_THREAD, _IDLE = 1, 3
_CLASS_SHIFT, _KEPT_SHIFT = 13, 11
_LEVEL_AND_HINTS = (1 << _KEPT_SHIFT) - 1


def of(thread: int) -> int:
    """Return 0 for a thread whose priority follows its nice value."""
    value = syscall("ioprio_get", _OF_ONE_THREAD, thread)
    return value if value >> _CLASS_SHIFT else 0


def give(thread: int, value: int) -> None:
    syscall("ioprio_set", _OF_ONE_THREAD, thread, value)


def is_idle(value: int) -> bool:
    return value >> _CLASS_SHIFT == _IDLE


def lowered(value: int) -> int:
    return _IDLE << _CLASS_SHIFT | value >> _CLASS_SHIFT << _KEPT_SHIFT | value & _LEVEL_AND_HINTS


def raised(value: int) -> int:
    """Undo `lowered`. A thread that has left the idle class meanwhile keeps what it has chosen."""
    if not is_idle(value):
        return value
    own_class = value >> _KEPT_SHIFT & 3
    return own_class << _CLASS_SHIFT | value & _LEVEL_AND_HINTS if own_class else 0
