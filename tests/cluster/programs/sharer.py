"""sharer.py NAME: changes its shared memory in every way until NAME.stop exists, and says whether all of it is right.

Each change is a few bytes, so that no later one hides a lost page. A private copy of each object is the judge.
"""

import fcntl
import mmap
import os
import random
import sys
import tempfile
import time
from pathlib import Path

MIB = 1 << 20
dice = random.Random(1)


class Shared:
    def __init__(self, size, name=None, flags=0):
        self.fd, self.size, self.expected = -1, size, mmap.mmap(-1, size + 4 * MIB, mmap.MAP_PRIVATE)
        self.expected.madvise(mmap.MADV_DONTFORK)  # A child that the freeze happens to catch is then small.
        self.expected[:size] = dice.randbytes(size)
        if name == "unlinked":  # This is how `multiprocessing` makes an array.
            self.fd, path = tempfile.mkstemp(dir="/dev/shm")
            os.unlink(path)
        elif name:
            self.fd = os.memfd_create(name, flags)
        if name:
            os.ftruncate(self.fd, size)
        self.memory = mmap.mmap(self.fd, size)
        self.memory[:] = self.expected[:size]

    def change(self):
        at, data, way = dice.randrange(len(self.memory) - 8), dice.randbytes(8), dice.randrange(20)
        if way == 0:
            at, data = at - at % mmap.PAGESIZE, bytes(min(mmap.PAGESIZE, len(self.memory) - at + at % mmap.PAGESIZE))
            self.memory.madvise(mmap.MADV_REMOVE, at, len(data))
        elif way < 4:  # This child is gone long before any round could see it.
            if not (child := os.fork()):
                self.memory[at : at + 8] = data
                os._exit(0)
            os.waitpid(child, 0)
        elif way < 10 and self.fd >= 0:
            os.pwrite(self.fd, data, at)
        else:
            self.memory[at : at + 8] = data
        self.expected[at : at + len(data)] = data

    def resize(self):
        self.memory.resize(size := len(self.memory) + dice.randrange(-9000, 9000))
        self.expected[size : size + 9000], self.size = bytes(9000), size

    def is_right(self):
        return self.memory[:] == self.expected[: self.size]

    def facts(self):
        status = os.fstat(self.fd)
        return (
            os.readlink(f"/proc/self/fd/{self.fd}"),
            status.st_uid,
            status.st_mode,
            fcntl.fcntl(self.fd, fcntl.F_GET_SEALS),
        )


anonymous, sealed, elastic = Shared(48 * MIB), Shared(6 * MIB, "sealed", os.MFD_ALLOW_SEALING), Shared(6 * MIB, "a b")
fcntl.fcntl(sealed.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
passing, facts, right = Shared(3 * MIB), (sealed.facts(), elastic.facts()), True
unlinked, linkable = Shared(32 * MIB, "unlinked"), os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR)
os.write(linkable, b"text")
print("ready", flush=True)
while not os.path.exists(f"{sys.argv[1]}.stop"):
    dice.choice((anonymous, sealed, elastic, passing, unlinked)).change()
    if not dice.randrange(20):
        dice.choice((elastic, unlinked)).resize()
    if not dice.randrange(100):
        right &= passing.is_right()
        passing = Shared(3 * MIB)
    time.sleep(0.005)
right &= all(one.is_right() for one in (anonymous, sealed, elastic, passing, unlinked))
right &= facts == (sealed.facts(), elastic.facts()) and os.fstat(elastic.fd).st_size == elastic.size
status = os.fstat(unlinked.fd)
right &= (status.st_size, status.st_uid, status.st_mode, status.st_nlink) == (
    unlinked.size,
    os.getuid(),
    0o100600,
    0,
)
os.link(str(linkable), "/dev/shm/named", src_dir_fd=os.open("/proc/self/fd", os.O_RDONLY))
right &= Path("/dev/shm/named").read_bytes() == b"text"
print("intact" if right else "damaged")
