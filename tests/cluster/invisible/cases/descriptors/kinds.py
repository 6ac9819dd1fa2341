"""The other kinds of descriptor that pre-flight allows come back as they were, and no access time changes."""

import fcntl
import os
import signal
import struct
import tempfile
from pathlib import Path

from case import checked, disturbed, expect, libc

top = Path(tempfile.mkdtemp(dir="/tmp"))
(top / "folder").mkdir()
for name in ("file", "leased"):
    (top / name).write_text("some text")
(top / "link").symlink_to("file")
out, into = os.pipe2(os.O_NONBLOCK)
fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, 1 << 18)
os.write(into, b"p" * 100_000)
sealed = os.memfd_create("sealed", os.MFD_ALLOW_SEALING)
os.write(sealed, b"fixed")
fcntl.fcntl(sealed, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW)
leased = os.open(top / "leased", os.O_RDONLY)
fcntl.fcntl(leased, fcntl.F_SETLEASE, fcntl.F_RDLCK)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
signals = checked(libc.signalfd(-1, struct.pack("Q120x", 1 << signal.SIGUSR1 - 1), 0))
if (child := os.fork()) == 0:
    signal.pause()
pidfd = os.pidfd_open(child)
opened = [
    os.open(top / "file", os.O_RDWR | os.O_APPEND | os.O_SYNC | os.O_NOFOLLOW),
    os.open(top / "link", os.O_PATH | os.O_NOFOLLOW),
    os.open(top / "folder", os.O_RDONLY | os.O_DIRECTORY),
    *(os.open(path, os.O_RDONLY) for path in ("/proc/self/status", "/sys/devices/system/cpu/online", "/dev/urandom")),
]
namespaces = {kind: os.open(f"/proc/self/ns/{kind}", os.O_RDONLY) for kind in ("uts", "ipc", "net", "pid", "mnt")}
os.write(nameless := os.open(top, os.O_TMPFILE | os.O_RDWR | os.O_EXCL), b"nameless")
aged = (top, top / "folder", top / "file")
for path in aged:
    os.utime(path, (1000, 2000))


def state():
    fds = (out, into, sealed, leased, signals, pidfd, *opened)
    return (
        [(fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_DIRECTORY, os.get_inheritable(fd)) for fd in fds],
        [os.readlink(f"/proc/self/fd/{fd}") for fd in (sealed, *opened)],
        [path.stat().st_atime for path in aged],
        (fcntl.fcntl(out, fcntl.F_GETPIPE_SZ), fcntl.fcntl(sealed, fcntl.F_GET_SEALS)),
        (fcntl.fcntl(leased, fcntl.F_GETLEASE), os.pread(nameless, 99, 0)),
    )


before = state()
disturbed()
signal.pidfd_send_signal(pidfd, signal.SIGKILL)
expect(state(), before)
expect((len(os.read(out, 1 << 20)), os.wait()), (100_000, (child, signal.SIGKILL)))
for kind, fd in namespaces.items():
    expect(os.readlink(f"/proc/self/fd/{fd}"), os.readlink(f"/proc/self/ns/{kind}"))
signal.raise_signal(signal.SIGUSR1)
expect(os.read(signals, 128)[0], signal.SIGUSR1)
