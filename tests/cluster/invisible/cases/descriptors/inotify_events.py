"""Unread events of every kind stay as they are, and a move adds none, even for watches that report every read."""

import os
import struct
import tempfile
from pathlib import Path

from case import checked, disturbed, expect, libc

ALL, CREATE, ATTRIB, IGNORED, DONT_FOLLOW, ONESHOT = 0xFFF, 0x100, 0x4, 0x8000, 0x2000000, -0x80000000


def watch(fd, path, mask):
    return checked(libc.inotify_add_watch(fd, bytes(path), mask))


def events(fd):
    """Cookies are numbered as they come, since only their equality means anything."""
    found, cookies = [], {0: 0}
    try:
        data = os.read(fd, 1 << 20)
    except BlockingIOError:
        return found
    while data:
        wd, mask, cookie, length = struct.unpack_from("iIII", data)
        found.append((wd, mask, cookies.setdefault(cookie, len(cookies)), data[16 : 16 + length].rstrip(b"\0")))
        data = data[16 + length :]
    return found


def prepare(top):
    """Two descriptors get the same events. One is read at once, and tells what the other must hold."""
    for name in ("a", "a/inner", "b", "gone"):
        (top / name).mkdir()
    for name in ("a/inner/file", "a/large", "doomed", "once", "unlinked"):
        (top / name).write_bytes(b"x" * (1 << 20 if name == "a/large" else 100))
    (top / "link").symlink_to("nowhere")
    kept = [(top / name).open(mode) for name, mode in (("a/large", "rb"), ("a/log", "wb"), ("unlinked", "rb"))]
    pair = [libc.inotify_init1(os.O_NONBLOCK) for _ in range(2)]
    for fd in pair:
        for name in ("a", "a/inner", "a/inner/file", "b", "gone", "doomed", "unlinked"):
            watch(fd, top / name, ALL & ~(0x18 if name == "unlinked" else 0))
        watch(fd, top / "link", ATTRIB | DONT_FOLLOW)
        watch(fd, top / "once", ALL | ONESHOT)
        libc.inotify_rm_watch(fd, watch(fd, top, CREATE))
    (top / "a/new").write_text("text")
    (top / "a/new").read_text()
    (top / "a/new").rename(top / "b/arrived")
    (top / "b/arrived").rename(top / "left")
    (top / "left").rename(top / "a/inner/back")
    (top / "a/inner/back").unlink()
    (top / "a/folder").mkdir()
    os.listdir(top / "a/folder")
    (top / "a/folder").rmdir()
    (top / "a/inner/file").chmod(0o600)
    (top / "b").rename(top / "c")
    for name in ("doomed", "unlinked"):
        (top / name).unlink()
    (top / "gone").rmdir()
    return top, pair[0], pair[1], events(pair[1]), kept


places = [prepare(Path(tempfile.mkdtemp(dir=folder))) for folder in ("/tmp", "/dev/shm", ".")]
disturbed()
for top, unread, emptied, wanted, kept in places:
    # Hosts that share a kernel, as the testbed's do, see each other close the files of a copy that has ended.
    closed = {(1, 0x8, 0, b"log"), (1, 0x10, 0, b"large")} if not str(top).startswith(("/tmp", "/dev")) else set()
    got = events(unread)
    expect((got[: len(wanted)], {*got[len(wanted) :], *events(emptied)} - closed), (wanted, set()))
    os.utime(top / "link", follow_symlinks=False)
    (top / "c/later").mkdir()
    (top / "once").write_text("twice")
    os.fchmod(kept[2].fileno(), 0o600)
    after = events(unread)
    expect([event[0] for event in after], [8, 4, 9, 9, 7])
    expect((after[3][1], watch(unread, top, CREATE)), (IGNORED, 11))
