"""Reads and sets a thread's I/O priority, and remembers it while the thread is lowered to the idle class.

The kernel stores 13 bits beside the class, and gives the highest two no meaning. A lowered thread keeps its former
class in those two bits. Its children therefore inherit that class, and a restart of the migrator does not lose it.
"""

from sojourn.system.libc import syscall

_OF_ONE_THREAD, _IDLE = 1, 3
_CLASS_SHIFT, _SAVED_SHIFT = 13, 11
_LEVEL_AND_HINTS = (1 << _SAVED_SHIFT) - 1


def get(thread: int) -> int:
    """Return a thread's I/O priority, or 0 if the priority follows its nice value."""
    value = syscall("ioprio_get", _OF_ONE_THREAD, thread)
    return value if value >> _CLASS_SHIFT else 0


def set_for(thread: int, value: int) -> None:
    syscall("ioprio_set", _OF_ONE_THREAD, thread, value)


def is_idle(value: int) -> bool:
    return value >> _CLASS_SHIFT == _IDLE


def lowered(value: int) -> int:
    """Return the priority in the idle class, with the former class saved in its spare bits."""
    return _IDLE << _CLASS_SHIFT | value >> _CLASS_SHIFT << _SAVED_SHIFT | value & _LEVEL_AND_HINTS


def restored(value: int) -> int:
    """Undo `lowered`. A thread that has left the idle class meanwhile keeps the priority that it has chosen."""
    if not is_idle(value):
        return value
    saved_class = value >> _SAVED_SHIFT & 3
    return saved_class << _CLASS_SHIFT | value & _LEVEL_AND_HINTS if saved_class else 0
