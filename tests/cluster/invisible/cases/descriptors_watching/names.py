"""Watches a shared folder, which the test changes while the task is frozen or stored. It is told of each change."""

import os
import struct
from pathlib import Path

from case import checked, disturbed, expect, libc

MODIFY, MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x2, 0x40, 0x80, 0x100, 0x200
os.mkdir("watched")
for name in ("grown", "removed", "renamed", "same"):
    Path("watched", name).write_text(name)
fd, events = libc.inotify_init1(os.O_NONBLOCK), []
checked(libc.inotify_add_watch(fd, b"watched", MODIFY | MOVED_FROM | MOVED_TO | CREATE | DELETE))
os.mknod("watched/unread")
disturbed()
data = os.read(fd, 1 << 16)
while data:
    _, mask, _, length = struct.unpack_from("iIII", data)
    events.append((mask, data[16 : 16 + length].rstrip(b"\0").decode()))
    data = data[16 + length :]
expect(events[0], (CREATE, "unread"))
wanted = [(MODIFY, "grown"), (MOVED_FROM, "renamed"), (MOVED_TO, "other"), (CREATE, "new"), (DELETE, "removed")]
expect(sorted(events[1:]), wanted)
