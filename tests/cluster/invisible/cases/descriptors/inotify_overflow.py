"""A queue that has overflowed keeps its overflow in its place, before the events that came once there was room."""

import os
import struct
import tempfile
from pathlib import Path

from case import checked, disturbed, expect, libc

CREATE, DELETE, OVERFLOW = 0x100, 0x200, 0x4000
room, folder = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()), tempfile.mkdtemp(dir="/dev/shm")
fd = libc.inotify_init()
checked(libc.inotify_add_watch(fd, folder.encode(), CREATE | DELETE))
for _ in range(room // 2 + 1):
    os.mknod(f"{folder}/f")
    os.unlink(f"{folder}/f")
os.read(fd, 32 * 10)
os.mknod(f"{folder}/last")
disturbed()
data = os.read(fd, 64 * room)
expect(len(data), 32 * (room - 10) + 16 + 32)
expect([event[0] for event in struct.iter_unpack("4xI24x", data[:-48])], [CREATE, DELETE] * (room // 2 - 5))
expect(struct.unpack("4xI8x4xI8x4s12x", data[-48:]), (OVERFLOW, CREATE, b"last"))
