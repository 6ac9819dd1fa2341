"""The ends of Unix connections keep their names, and their peers' credentials."""

import os
import select
import signal
import socket
import struct
from contextlib import suppress

from case import disturbed, expect

PATH, SO_PEERGROUPS = f"/tmp/peers-{os.getpid()}", 59


def view(handle):
    credentials = struct.unpack("iII", handle.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    groups = handle.getsockopt(socket.SOL_SOCKET, SO_PEERGROUPS, 256)
    return handle.getsockname(), handle.getpeername(), credentials, groups, os.fstat(handle.fileno()).st_uid


def listening(name, kind=socket.SOCK_STREAM):
    handle = socket.socket(socket.AF_UNIX, kind)
    handle.bind(name), handle.listen()
    return handle


def connected(name, kind=socket.SOCK_STREAM, own_name=None):
    handle = socket.socket(socket.AF_UNIX, kind)
    if own_name:
        handle.bind(own_name)
    handle.connect(name)
    return handle


def child(work):
    if not (pid := os.fork()):
        work()
        os._exit(0)
    return pid


def converse(*handles):
    """A child holds these, and compares what it sees of them when it is asked."""
    before = [view(handle) for handle in handles]
    for handle in handles:
        handle.send(b"ready")
    handles[0].recv(1)
    handles[0].send(repr([view(handle) for handle in handles] == before).encode())


server, abstract = listening(PATH), listening(b"\0peers", socket.SOCK_SEQPACKET)
caller = child(lambda: converse(connected(PATH, own_name=f"{PATH}.client"), connected(b"\0peers", abstract.type)))
kept = [server.accept()[0], abstract.accept()[0]]
os.waitpid(child(lambda: connected(PATH).send(b"farewell")), 0)
kept.append(server.accept()[0])
with listening(f"{PATH}.once") as once:
    kept += connected(f"{PATH}.once"), once.accept()[0]
    os.unlink(f"{PATH}.once")

# The maker of one pair holds an end of it, and the maker of the other holds none.
near, far = socket.socketpair()
first = child(lambda: (near.close(), converse(far)))
far.close()
ends = socket.socketpair()
before = view(ends[0])
holder = child(lambda: (ends[0].recv(1), expect(view(ends[0]), before)))
waker = child(lambda: (os.kill(os.getpid(), signal.SIGSTOP), ends[1].send(b"?")))
os.waitpid(waker, os.WUNTRACED), ends[0].close(), ends[1].close()
kept.append(near)

# The process that had this one listen has ended, as after a daemon's fork.
inherited = socket.socket(socket.AF_UNIX)
inherited.bind(f"{PATH}.inherited")
founder = os.waitpid(child(inherited.listen), 0)[0]

watch = select.epoll()
watch.register(kept[0], select.EPOLLIN)
views = [view(handle) for handle in kept]
expect([one[2][0] for one in views[:2]], [caller, caller])
disturbed()
expect([view(handle) for handle in kept], views)
expect(watch.poll(0), [(kept[0].fileno(), select.EPOLLIN)])
expect([kept[2].recv(99), kept[2].recv(99)], [b"farewell", b""])
with suppress(BrokenPipeError):
    expect(kept[2].send(b"anybody?"), "EPIPE")
for handle in (kept[0], near):
    expect(handle.recv(5), b"ready"), handle.send(b"?"), expect(handle.recv(9), b"True")
os.kill(waker, signal.SIGCONT)
expect([os.waitpid(pid, 0)[1] for pid in (caller, first, holder, waker)], [0] * 4)
expect([view(connected(name))[2][0] for name in (PATH, f"{PATH}.inherited")], [os.getpid(), founder])
kept[3].close()
expect((kept[4].recv(9), os.path.exists(f"{PATH}.client")), (b"", True))
