"""An epoll set keeps members that have left their numbers, and reports each edge once."""

import os
import select
from select import EPOLLET, EPOLLEXCLUSIVE, EPOLLIN, EPOLLONESHOT, EPOLLOUT

from case import disturbed, expect


def member(poll, events, filled=True):
    out, into = os.pipe()
    os.write(into, b"x" * filled)
    poll.register(out, events)
    return out, into


edges, outer, shared = select.epoll(), select.epoll(), select.epoll()
told, fired = member(edges, EPOLLIN | EPOLLET), member(edges, EPOLLIN | EPOLLONESHOT)
edges.register(told[1], EPOLLOUT | EPOLLET)
expect(len(edges.poll(0)), 3)
untold = [member(edges, EPOLLIN | mode)[0] for mode in (0, EPOLLET, EPOLLONESHOT, EPOLLET | EPOLLEXCLUSIVE)]
outer.register(shared, EPOLLIN)
renumbered, closed_by_parent = member(shared, EPOLLIN, filled=False), member(shared, EPOLLIN, filled=False)
duplicate = os.dup(renumbered[0])
os.close(renumbered[0])
if os.fork():
    os.close(closed_by_parent[0])
    disturbed()
    expect(os.wait()[1], 0)
else:
    while os.path.exists(f"/proc/{os.getppid()}/fd/{closed_by_parent[0]}"):
        select.select([], [], [], 0.01)
    disturbed()
    os.close(fired[1])
    expect(sorted(edges.poll(0)), [(fd, EPOLLIN) for fd in untold])
    os.write(told[1], b"y")
    expect(sorted(edges.poll(0)), [(told[0], EPOLLIN), (untold[0], EPOLLIN)])
    expect(outer.poll(0), [])
    for _, into in (renumbered, closed_by_parent):
        os.write(into, b"x")
    expect(outer.poll(0), [(shared.fileno(), EPOLLIN)])
    shared.unregister(closed_by_parent[0])
    os.dup2(duplicate, renumbered[0])
    shared.modify(renumbered[0], EPOLLIN)
    expect(shared.poll(0), [(renumbered[0], EPOLLIN)])
