"""Keeps the migrator's memory at what it uses, where it would stay at the most that it ever used."""

import ctypes
import gc

from sojourn.system.libc import libc

_M_ARENA_MAX = -8
_IS_GLIBC = hasattr(libc, "gnu_get_libc_version")


def share_among_threads() -> None:
    """Before any thread starts. Or glibc makes up to eight heaps a core, and each keeps some MiB that are free."""
    if _IS_GLIBC:
        libc.mallopt(_M_ARENA_MAX, 1)


def give_back() -> None:
    """It stops every thread for up to some tens of milliseconds, so not while a task may be frozen.

    Netlink messages and ended tasks are cyclic, and Python only collects old cycles when more is being allocated.
    """
    gc.collect()
    if _IS_GLIBC:
        libc.malloc_trim(ctypes.c_size_t(0))
