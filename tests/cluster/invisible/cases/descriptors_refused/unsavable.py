"""One of each of the other things that are refused. A watch that reports every read shows that nothing is touched."""

import os
import resource
import select
import socket

from case import checked, disturbed, expect, libc

resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
pipes = [os.pipe() for _ in range(1030)]
packets = os.pipe2(os.O_DIRECT)
os.mkfifo("/tmp/fifo")
references = os.open("/tmp/fifo", os.O_PATH), os.pidfd_open(1), os.pidfd_open(os.getpid(), os.O_EXCL)
poll, (sender, receiver), (member, into) = select.epoll(), socket.socketpair(), os.pipe()
poll.register(member)
socket.send_fds(sender, [b"."], [member])
os.close(member)
os.mkdir("watched")
log = os.open("watched/log", os.O_CREAT | os.O_WRONLY)
os.link("watched/log", "watched/former")
renamed = os.open("watched/former", os.O_RDONLY)
os.unlink("watched/former")
unnamed = os.open(".", os.O_TMPFILE | os.O_WRONLY)
events = libc.inotify_init()
for path in (b"watched", b"/tmp"):
    checked(libc.inotify_add_watch(events, path, 0xFFF))
disturbed()
(unread := select.poll()).register(events, select.POLLIN)
expect(unread.poll(0), [])
