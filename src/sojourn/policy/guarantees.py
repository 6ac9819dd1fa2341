"""Gets each job of a priority group onto the group's hosts in time: which hosts, and by when."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from sojourn.policy import queueing
from sojourn.policy.decisions import Promise
from sojourn.policy.eviction import START_SECONDS, TRYING_SECONDS
from sojourn.policy.placement import Placing, door, need_bytes, promise
from sojourn.policy.preemption import Demand, Harm, Preemption
from sojourn.policy.projected_state import ProjectedState
from sojourn.policy.queueing import Pairs
from sojourn.policy.snapshot import Newcomer, Request, Task
from sojourn.text import format_duration


class _Option(NamedTuple):
    """The least is the best. A job is owed the shortest of the guarantees of the hosts that can be cleared for it."""

    access_seconds: float
    kills: bool
    is_new: bool
    harm: Harm
    host: str


class Guarantees:
    def __init__(self, board: ProjectedState) -> None:
        self._board = board
        self.kept: set[str] = set()  # hosts where room is being made
        self._demands: dict[str, list[Demand]] = defaultdict(list)
        self._by_group: dict[int, list[str]] = defaultdict(list)
        for name in sorted(name for name, host in board.hosts.items() if host.priority_gid is not None):
            self._by_group[board.hosts[name].priority_gid or 0].append(name)
        arriving: dict[str, list[Task]] = defaultdict(list)
        for task in board.snapshot.tasks if self._by_group else ():
            if task.heading:
                arriving[task.heading].append(task)
        self._guests = {
            name: Preemption(board, name, arriving[name]) for names in self._by_group.values() for name in names
        }

    def hosts_of(self, request: Request) -> list[str]:
        return sorted(name for gid in request.groups & self._by_group.keys() for name in self._by_group[gid])

    def honour(self, requests: Sequence[Request]) -> None:
        """Starts each, or promises it hosts, the oldest first. One that guests are not in the way of is only queued."""
        board = self._board
        if not (entitled := sorted(filter(self.hosts_of, requests), key=lambda one: (-one.waited_seconds, one.id))):
            return
        # What the last plan promised stands, so that an older job does not take what was cleared for a younger one
        # on another host. On its own hosts it comes first.
        later = {request.id: pairs for request in entitled if (pairs := self._earlier_promise(request))}
        for pairs in later.values():
            self._promise(pairs)
        # Priority is a right over guests on the group's hosts, and none to starve a large job anywhere else.
        overdue = self._keep_room(one for one in requests if queueing.is_overdue(one) and one.id not in later)
        hopeless: set[Hashable] = set()
        for request in entitled:
            if not (mine := later.pop(request.id, [])) and queueing.shape(request) in hopeless:
                continue
            earlier = [name for _, name in mine]
            behind = [pair for pairs in later.values() for pair in pairs if pair[1] in earlier] if mine else []
            behind += self._outranked(request, earlier, overdue.values())
            promise(board, mine + behind, -1)
            if served := self._serve(request, earlier):
                hopeless.clear()
            elif not mine and request.id not in overdue:
                hopeless.add(queueing.shape(request))
            promise(board, behind, 1)
            if served and request.id in overdue:
                promise(board, overdue.pop(request.id)[1], -1)
        for _, pairs in overdue.values():
            promise(board, pairs, -1)

    def make_room(self) -> None:
        """The host that is due first has the first choice of where its guests go."""
        for name in sorted(self._demands, key=lambda name: (min(self._board.guaranteed[name]), name)):
            self._guests[name].clear(self._demands[name])
            if (seconds := min(self._board.guaranteed[name])) > 0:
                self._board.plan.signals_due[name] = seconds

    def _keep_room(self, requests: Iterable[Request]) -> dict[str, tuple[Request, Pairs]]:
        """For each as if it were alone, since a priority job goes before only some of them."""
        kept = {}
        for request in requests:
            kept[request.id] = request, (pairs := queueing.keep_room(self._board, request))
            promise(self._board, pairs, -1)
        promise(self._board, (pair for _, pairs in kept.values() for pair in pairs), 1)
        return kept

    def _earlier_promise(self, request: Request) -> Pairs:
        pairs, own = list(zip(request.newcomers, request.promised, strict=False)), self.hosts_of(request)
        return pairs if all(name in own and self._is_open(request, one, name) for one, name in pairs) else []

    def _outranked(self, request: Request, earlier: Sequence[str], overdue: Iterable[tuple[Request, Pairs]]) -> Pairs:
        """Of the room kept on its group's hosts, all but that for an older job of the group."""
        own = set(self.hosts_of(request))
        return [
            (newcomer, name)
            for other, pairs in overdue
            for newcomer, name in pairs
            if other is request
            or name in earlier
            or (
                name in own
                and (
                    self._board.hosts[name].priority_gid not in other.groups
                    or other.waited_seconds <= request.waited_seconds
                )
            )
        ]

    def _is_open(self, request: Request, newcomer: Newcomer, name: str) -> bool:
        """Nobody is turned out of a host that the job would not be started on."""
        pointed_at = newcomer.hosts == frozenset([name]) or newcomer.origin == name
        trusted = self._board.hosts[name].fresh or (pointed_at and not newcomer.claim_bytes)
        return trusted and not door(self._board, request, newcomer, name)

    def _promise(self, pairs: Pairs) -> None:
        promise(self._board, pairs, 1)
        for _, name in pairs:
            self._board.guaranteed.setdefault(name, [])

    def _serve(self, request: Request, earlier: Sequence[str]) -> bool:
        board = self._board
        if not (pairs := self._choose(request, earlier)):
            return False
        if decisions := Placing(board, request, self.kept, self.hosts_of(request)).place():
            board.plan.starts[request.id] = decisions
            return True
        self._promise(pairs)
        names = tuple(name for _, name in pairs)
        due_in = self._due_in_seconds(request, names)
        board.plan.promises[request.id] = Promise(names, due_in)
        when = f"in {format_duration(due_in)}" if due_in > 0 else "now"
        board.plan.waiting[request.id] = f"Room is being made on {', '.join(sorted({*names}))}; it is due {when}."
        self.kept.update(names)
        for name in {*names}:
            self._demands[name].append(demand := self._demand(request, name, due_in))
            board.guaranteed[name].append(demand.signal_in_seconds)
        return True

    def _due_in_seconds(self, request: Request, names: Sequence[str]) -> float:
        hosts = [self._board.hosts[name] for name in names]
        soonest = max(host.vacate_seconds for host in hosts) + START_SECONDS
        return max(soonest, min(host.access_seconds for host in hosts)) - request.waited_seconds

    def _demand(self, request: Request, name: str, due_in: float) -> Demand:
        board = self._board
        signal_in = due_in - board.hosts[name].vacate_seconds - START_SECONDS
        return Demand(request, board.promised_bytes[name], board.promised_gpus[name], signal_in)

    def _choose(self, request: Request, earlier: Sequence[str]) -> Pairs:
        """A host for each task, or none if the group's own jobs are in the way, or its hosts are closed."""
        pairs: Pairs = []
        for index, newcomer in enumerate(request.newcomers):
            options = self._options(request, newcomer, earlier[index : index + 1])
            # It changes hosts only to save a guest from its signal, and only while there is time to begin again.
            if not options or (options[0].kills and not newcomer.gpus and self._has_time(request, earlier)):
                others = [name for name in self.hosts_of(request) if name not in earlier[index : index + 1]]
                options += self._options(request, newcomer, others, is_new=True)
            if not options:
                break
            pairs.append((newcomer, min(options).host))
            promise(self._board, pairs[-1:], 1)
        promise(self._board, pairs, -1)
        return pairs if len(pairs) == len(request.newcomers) else []

    def _has_time(self, request: Request, names: Sequence[str]) -> bool:
        return self._demand(request, names[0], self._due_in_seconds(request, names)).signal_in_seconds > TRYING_SECONDS

    def _options(
        self, request: Request, newcomer: Newcomer, names: Sequence[str], *, is_new: bool = False
    ) -> list[_Option]:
        board, options = self._board, []
        for name in (name for name in names if self._is_open(request, newcomer, name)):
            host, due_in = board.hosts[name], self._due_in_seconds(request, [name])
            before = self._demand(request, name, due_in)
            after = before._replace(
                size_bytes=before.size_bytes + need_bytes(newcomer), gpus=before.gpus + newcomer.gpus
            )
            harm = self._guests[name].harm(before, after)
            if harm is None or (harm.signals > 0 and board.is_closing(name, max(due_in, host.vacate_seconds))):
                continue
            options.append(_Option(host.access_seconds, harm.signals > 0, is_new, harm, name))
        return options
