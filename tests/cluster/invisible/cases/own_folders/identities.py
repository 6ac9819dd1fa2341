"""Every kind of file keeps its inode number, its times and its place in a listing."""

import mmap
import os
import tempfile
from pathlib import Path

from case import disturbed, expect

FIELDS = ("st_ino", "st_ctime_ns", "st_mtime_ns", "st_mode", "st_nlink", "st_size", "st_uid")


def described(top):
    paths = (os.path.join(folder, name) for folder, *names in os.walk(top) for name in (".", *names[0], *names[1]))
    return [(path, [getattr(os.lstat(path), field) for field in FIELDS]) for path in paths]


tops, mappings = [Path(tempfile.mkdtemp(dir=folder)) for folder in ("/tmp", "/var/tmp", "/dev/shm")], []
for top in tops:
    (top / "folder").mkdir()
    for number in range(300):
        (top / "folder" / str(number)).write_text("text" * number)
    os.link(top / "folder/7", top / "hard")
    os.symlink("nowhere", top / "soft")
    os.mkfifo(top / "pipe")
    os.ftruncate(fd := os.open(top / "mapped", os.O_RDWR | os.O_CREAT), 1 << 30)
    mappings.append(mmap.mmap(fd, 1 << 20))
    mappings[-1][5000:5004] = b"kept"
before = [described(top) for top in tops]
disturbed()
expect([described(top) for top in tops], before)
expect([mapping[5000:5004] for mapping in mappings], [b"kept"] * 3)
expect({(top / "folder/299").read_text() for top in tops}, {"text" * 299})
