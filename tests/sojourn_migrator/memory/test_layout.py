"""Tests of finding and reading pages, on the memory of real processes."""

import ctypes
import mmap
import os
import subprocess
import time
from contextlib import suppress
from functools import partial
from mmap import PAGESIZE
from types import SimpleNamespace

import pytest

from sojourn_migrator.linux.ranges import Ranges
from sojourn_migrator.memory import layout, remote_read
from sojourn_migrator.memory.dirty_tracking import has_pinned_pages


@pytest.fixture
def memory():
    memory = mmap.mmap(-1, 64 * PAGESIZE, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    return memory, lambda first, end: (start + first * PAGESIZE, start + end * PAGESIZE)


def release_page_and_sleep(pipe, seconds):
    with suppress(BlockingIOError):
        os.read(pipe, PAGESIZE)
    time.sleep(seconds)


@pytest.mark.parametrize("present", [layout.present, layout.present_by_entries])
def test_old_kernels_and_new_find_the_same_pages(memory, present):
    memory, pages = memory
    for page in (0, 5, 6, 63):
        memory[page * PAGESIZE] = 1
    assert layout.areas(os.getpid()).within(*pages(0, 64)) == [pages(0, 64)]
    assert list(present(os.getpid(), Ranges([pages(0, 64)]))) == [pages(0, 1), pages(5, 7), pages(63, 64)]


def test_memory_that_a_child_gets_as_zeros_is_known(memory):
    memory, pages = memory
    memory.madvise(18, 8 * PAGESIZE, 2 * PAGESIZE)
    assert layout.wiped_on_fork(os.getpid()).within(*pages(0, 64)) == [pages(8, 10)]


def test_a_page_that_the_kernel_holds_for_a_moment_is_still_collapsed(monkeypatch):
    memory = mmap.mmap(-1, 2 * layout.HUGE_BYTES, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    memory.write(b"x" * len(memory))
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    start = address + -address % layout.HUGE_BYTES
    where, (out, into), pidfd = Ranges([(start, start + layout.HUGE_BYTES)]), os.pipe(), os.pidfd_open(os.getpid())
    held = (ctypes.c_size_t * 2)(start, PAGESIZE)
    assert ctypes.CDLL(None).vmsplice(into, held, ctypes.c_size_t(1), 0) == PAGESIZE
    memory.madvise(mmap.MADV_HUGEPAGE)  # This comes only now, because it wakes khugepaged.
    layout.collapse_huge_pages(pidfd, where)
    assert not layout.huge(os.getpid(), where)  # The collapse gives up on a page that stays held.

    os.set_blocking(out, False)
    monkeypatch.setattr(layout, "time", SimpleNamespace(sleep=partial(release_page_and_sleep, out)))
    layout.collapse_huge_pages(pidfd, where)
    assert list(layout.huge(os.getpid(), where)) == list(where)
    for fd in (out, into, pidfd):
        os.close(fd)


def test_reading_leaves_shared_pages_shared():
    program = "import os; m = os.urandom(16 << 20); os.fork() and print(id(m), flush=True); os.read(0, 1)"
    with subprocess.Popen(["/usr/bin/python3", "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as pair:
        start = int(pair.stdout.readline()) // PAGESIZE * PAGESIZE
        whole = start, start + (16 << 20)
        assert remote_read.read_into(pair.pid, [whole], memoryview(bytearray(16 << 20))) == [whole]
        assert layout.sizes(pair.pid, "smaps_rollup")["Shared_Dirty"] > 16 << 20


def test_a_file_open_for_direct_reads_counts_as_pinned_pages():
    assert not has_pinned_pages(os.getpid())
    fd = os.open(__file__, os.O_RDONLY | os.O_DIRECT)
    try:
        assert has_pinned_pages(os.getpid())
    finally:
        os.close(fd)
