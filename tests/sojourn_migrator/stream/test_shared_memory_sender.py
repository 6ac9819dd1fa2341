"""A real memfd of this process is sent to a page store, and compared with the memfd that arrives."""

import mmap
import os
import random
import secrets
from contextlib import closing
from math import inf

import pytest

from sojourn.errors import SojournError
from sojourn.system.cgroups import Cgroup
from sojourn.text import KIB, MIB
from sojourn_migrator.stream.lazy_page_store import LazyPageStore
from sojourn_migrator.stream.pieces import SHARED_OBJECT, LazyData
from sojourn_migrator.stream.shared_memory_sender import SharedMemorySender

SIZE = 8 * MIB


class Copy:
    def __init__(self, folder, cgroup):
        self.fd, self.arrived, self.cgroup = os.memfd_create("original"), os.memfd_create("arrived"), cgroup
        os.write(self.fd, random.Random(1).randbytes(SIZE))
        self.memory, self.inode = mmap.mmap(self.fd, SIZE), os.fstat(self.fd).st_ino
        self.sender, self.store = SharedMemorySender(with_files=False), LazyPageStore(folder, inf)
        assert self.sender.track([os.getpid()])[self.inode] == b"original"
        self.store.add_shared_object(self.inode, self.arrived, cgroup)

    def take(self, chunks):
        """Return the number of bytes in the chunks."""
        total = 0
        for pieces, payload in chunks:
            at = 0
            for piece in (piece for piece in pieces if piece.pid == SHARED_OBJECT + self.inode):
                self.store.take(piece, payload[at : (at := at + piece.length * isinstance(piece, LazyData))])
            total += at
        return total

    def round(self):
        self.sender.scan()
        sent = self.take(self.sender.changes())
        assert os.pread(self.arrived, 2 * SIZE, 0).rstrip(b"\0") == os.pread(self.fd, 2 * SIZE, 0).rstrip(b"\0")
        return sent

    def close(self):
        for one in (self.sender, self.store, self.memory):
            one.close()
        for fd in (self.fd, self.arrived):
            os.close(fd)


@pytest.fixture
def copy(tmp_path):
    (cgroup := Cgroup(f"sojourn-test-{secrets.token_hex(4)}")).create()
    try:
        with closing(Copy(tmp_path, cgroup)) as made:
            assert made.round() == SIZE
            yield made
    finally:
        cgroup.remove()


def test_only_changed_blocks_are_sent_again(copy):
    assert copy.round() == 0
    copy.memory[5 * MIB] ^= 1
    os.pwrite(copy.fd, b"through the descriptor", MIB)
    assert copy.round() == 2 * 64 * KIB
    copy.memory.madvise(mmap.MADV_REMOVE, 2 * MIB, MIB)
    assert copy.round() == 0
    assert os.fstat(copy.arrived).st_blocks * 512 == os.fstat(copy.fd).st_blocks * 512 == SIZE - MIB


def test_an_object_may_shrink_and_grow(copy):
    for size in (SIZE - 5, 3 * MIB + 17, SIZE + MIB, 0, SIZE):
        os.ftruncate(copy.fd, size)
        copy.round()
        os.pwrite(copy.fd, b"end", size)
        copy.round()


def test_a_change_that_is_undone_after_it_was_read_is_sent_again(copy):
    copy.memory[0] ^= 1
    copy.sender.scan()
    copy.memory[1] ^= 1
    copy.take(copy.sender.changes())
    copy.memory[1] ^= 1
    assert copy.round() == 64 * KIB


def test_the_audit_finds_a_lost_change(copy):
    copy.take(copy.sender.audit())
    copy.memory[MIB] ^= 1
    with pytest.raises(SojournError, match="The audit found"):
        copy.take(copy.sender.audit())


def test_the_arriving_pages_are_charged_to_the_task(copy):
    copy.store.finish()
    assert copy.cgroup.memory_peak_bytes() >= SIZE


def test_an_object_that_was_not_announced_is_refused(tmp_path):
    with pytest.raises(SojournError, match="not announced"):
        LazyPageStore(tmp_path, inf).take(LazyData(SHARED_OBJECT + 7, 0, 1), memoryview(b"x"))
