"""Returns the migrator's freed memory to the kernel. Otherwise its size would stay at its peak."""

import ctypes
import gc

from sojourn.system.libc import libc

_M_ARENA_MAX = -8
_IS_GLIBC = hasattr(libc, "gnu_get_libc_version")


def use_one_arena() -> None:
    """Make all threads share one malloc arena. Call this before any thread starts.

    By default glibc makes up to eight arenas for each core, and each arena keeps a few MiB of free memory.
    """
    if _IS_GLIBC:
        libc.mallopt(_M_ARENA_MAX, 1)


def trim() -> None:
    """Collect garbage, and return the free memory to the kernel.

    This stops every thread for up to tens of milliseconds, so do not call it while a task may be frozen. Netlink
    messages and ended tasks are reference cycles, and Python collects old cycles only when more is being allocated.
    """
    gc.collect()
    if _IS_GLIBC:
        libc.malloc_trim(ctypes.c_size_t(0))
