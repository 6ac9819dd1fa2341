"""Works out how CRIU can rebuild a process tree, or why it cannot, by following CRIU's `prepare_pstree_ids`.

A process gets its session only from its parent. For a child of the root that is in another session, CRIU makes a helper
process in that session fork the child and exit, so that the nearest subreaper adopts the child. Any other process that
cannot inherit its session is therefore listed as a child of the root, and its true parent is made that subreaper.
"""

import os
from collections.abc import Iterator
from typing import NamedTuple

from sojourn.model.record import Record

_FIRST_REAL_TIME_SIGNAL, _LOWEST_CUT_STATUS = 32, 128


class TreeMember(NamedTuple):
    """Describes one process of the tree, which may be a zombie."""

    pid: int
    parent: int
    group: int
    session: int
    is_zombie: bool
    status: int  # a zombie's exit status, as `wait` gives it


class Obstacle(NamedTuple):
    """Says why CRIU cannot restore one process."""

    pid: int
    predicate: str
    is_zombie: bool = False  # A zombie's obstacle ends as soon as its parent waits for it.


class TreePlan(Record, frozen=True):
    """Lists the changes that CRIU needs in order to rebuild the tree."""

    orphans: list[int]  # the processes that are listed as children of the root
    adopters: list[int]  # their true parents, which are subreapers while CRIU's helpers exit
    # The sessions whose leader has exited. The leader is briefly restored as a zombie child of the given parent.
    lost_leaders: dict[int, int]
    statuses: dict[int, int]  # the exit status of each zombie for which CRIU would cut it to 7 bits


class TreePlanner:
    """Computes the plan for rebuilding a process tree, and the obstacles that no plan can overcome."""

    def __init__(self, members: list[TreeMember], *, root_is_subreaper: bool) -> None:
        """Plan the tree of `members`, of which the first is the root."""
        self._members, self._root = {member.pid: member for member in members}, members[0]
        # For a session leader, the session of the children that it forked before it called setsid.
        self._started_in: dict[int, int] = {}
        self.adopted = [member for member in members[1:] if not self._inherits(member)]
        orphans = [member for member in self.adopted if member.parent != self._root.pid]
        statuses = {member.pid: member.status >> 8 for member in members if member.is_zombie}
        self.plan = TreePlan(
            [member.pid for member in orphans],
            sorted({member.parent for member in (orphans if root_is_subreaper else self.adopted)}),
            {member.session: member.parent for member in orphans if member.session not in self._members},
            {pid: status for pid, status in statuses.items() if status >= _LOWEST_CUT_STATUS},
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
                yield Obstacle(member.pid, "is in a process group whose leader has gone over to another group")
            if member.is_zombie and (os.WCOREDUMP(member.status) or member.status & 0x7F >= _FIRST_REAL_TIME_SIGNAL):
                yield Obstacle(member.pid, "is a zombie that dumped core or died of a real-time signal", is_zombie=True)

    def _with_ancestors(self, pid: int) -> Iterator[TreeMember]:
        """Yield a process, and then its ancestors."""
        while member := self._members.get(pid):
            yield member
            pid = member.parent

    def _inherits(self, member: TreeMember) -> bool:
        """Return whether a process can get its session by being forked.

        A session leader can fork a child before its own setsid, but only into the session in which the leader started.
        """
        if member.session in (member.pid, self._members[member.parent].session):
            return True
        leaders = list[int]()
        for ancestor in self._with_ancestors(member.parent):
            if ancestor.session == member.session:
                self._started_in |= dict.fromkeys(leaders, member.session)
                # CRIU looks for the session's leader among the ancestors. A plain process leaves its leader behind.
                return ancestor.session != self._root.session or self._root.session == self._root.pid
            if ancestor.session != ancestor.pid or self._started_in.get(ancestor.pid, member.session) != member.session:
                break
            leaders.append(ancestor.pid)
        return False

    def _adopter(self, member: TreeMember) -> int | None:
        """Return the parent that the member would end up with, or None if CRIU would give it no helper."""
        if member.session == self._root.session:
            return None
        if member.session not in self._members:
            return self.plan.lost_leaders.get(member.session, self._root.pid)
        subreapers = (above.pid for above in self._with_ancestors(member.session) if above.pid in self.plan.adopters)
        return next(subreapers, self._root.pid)
