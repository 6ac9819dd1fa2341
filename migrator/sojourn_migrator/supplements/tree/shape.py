"""Works out how CRIU can build a tree of processes again, or why it cannot. It follows `prepare_pstree_ids` in CRIU.

A process gets its session only from its parent. For a child of the root that is in another session, CRIU has a helper
in that session fork it and exit, so that the nearest subreaper adopts it. Any other process that cannot inherit its
session is therefore listed as a child of the root, and its true parent is made that subreaper.
"""

import os
from collections.abc import Iterator
from typing import NamedTuple

from sojourn.model.record import Record

_FIRST_REAL_TIME_SIGNAL, _LOWEST_CUT_STATUS = 32, 128


class Member(NamedTuple):
    pid: int
    parent: int
    group: int
    session: int
    is_zombie: bool
    status: int  # of a zombie, as `wait` gives it


class Obstacle(NamedTuple):
    pid: int
    predicate: str
    is_zombie: bool = False  # such an obstacle ends as soon as the parent waits for the process


class Plan(Record, frozen=True):
    orphans: list[int]  # which are listed as children of the root
    adopters: list[int]  # which are subreapers while the helpers exit
    lost_leaders: dict[int, int]  # sessions whose leader is restored as a zombie for a moment, each with its parent
    statuses: dict[int, int]  # the zombies whose exit status CRIU would cut


class Shape:
    def __init__(self, members: list[Member], *, root_is_subreaper: bool) -> None:
        """The root is the first member."""
        self._members, self._root = {member.pid: member for member in members}, members[0]
        self._born_in: dict[int, int] = {}  # for a session's leader, the session of the children that it forked earlier
        self.adopted = [member for member in members[1:] if not self._inherits(member)]
        away = [member for member in self.adopted if member.parent != self._root.pid]
        self.plan = Plan(
            [member.pid for member in away],
            sorted({member.parent for member in (away if root_is_subreaper else self.adopted)}),
            {member.session: member.parent for member in away if member.session not in self._members},
            {one.pid: one.status >> 8 for one in members if one.is_zombie and one.status >> 8 >= _LOWEST_CUT_STATUS},
        )

    def obstacles(self) -> Iterator[Obstacle]:
        for member in self.adopted:
            if member.is_zombie and member.parent != self._root.pid:
                yield Obstacle(member.pid, "is a zombie from another session than its parent's", is_zombie=True)
            elif self._adopter(member) != member.parent:
                yield Obstacle(member.pid, "is in a session in which CRIU cannot give it its parent back")
        for member in list(self._members.values())[1:]:
            leader = self._members.get(member.group)
            if leader and leader.group != leader.pid:
                yield Obstacle(member.pid, "is in a process group whose leader has gone over to another")
            if member.is_zombie and (os.WCOREDUMP(member.status) or member.status & 0x7F >= _FIRST_REAL_TIME_SIGNAL):
                yield Obstacle(member.pid, "is a zombie that dumped core or died of a real-time signal", is_zombie=True)

    def _with_ancestors(self, pid: int) -> Iterator[Member]:
        """Yield a process, and then its ancestors."""
        while member := self._members.get(pid):
            yield member
            pid = member.parent

    def _inherits(self, member: Member) -> bool:
        """A leader can fork a child before its own setsid, but only into the one session that it was born in."""
        if member.session in (member.pid, self._members[member.parent].session):
            return True
        leaders = list[int]()
        for ancestor in self._with_ancestors(member.parent):
            if ancestor.session == member.session:
                self._born_in |= dict.fromkeys(leaders, member.session)
                # CRIU looks for the session's leader among the ancestors, and a plain process leaves that behind.
                return ancestor.session != self._root.session or self._root.session == self._root.pid
            if ancestor.session != ancestor.pid or self._born_in.get(ancestor.pid, member.session) != member.session:
                break
            leaders.append(ancestor.pid)
        return False

    def _adopter(self, member: Member) -> int | None:
        """Return the parent that the member would end up with, or None if CRIU would give it no helper."""
        if member.session == self._root.session:
            return None
        if member.session not in self._members:
            return self.plan.lost_leaders.get(member.session, self._root.pid)
        subreapers = (one.pid for one in self._with_ancestors(member.session) if one.pid in self.plan.adopters)
        return next(subreapers, self._root.pid)
