"""Where the tasks of one request start: each on the host that it costs least on, and all or none."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from math import ceil

from sojourn.policy import cost
from sojourn.policy.decisions import Decision
from sojourn.policy.projected_state import CAUTION, ProjectedState
from sojourn.policy.snapshot import Newcomer, Request
from sojourn.text import MIB, format_size

UNKNOWN_BYTES = 64 * MIB  # that a task which claims nothing may well turn out to need
SPARED = 0.5  # the share of hosts that is kept from a job which could fill them all
_HOSTS_PRICED = 8


def need_bytes(newcomer: Newcomer) -> int:
    """One that claims nothing still does not start where there is no room at all."""
    return max(newcomer.claim_bytes, 1)


def promise(board: ProjectedState, pairs: Iterable[tuple[Newcomer, str]], sign: int) -> None:
    """Sets room aside for tasks that wait, each on its host, or with -1 gives it back."""
    for newcomer, name in pairs:
        board.promised_bytes[name] += sign * need_bytes(newcomer)
        board.promised_gpus[name] += sign * newcomer.gpus


def door(board: ProjectedState, request: Request, newcomer: Newcomer, name: str) -> str | None:
    """Why it could not start there even on an empty host."""
    if newcomer.hosts is not None and name not in newcomer.hosts:
        return "the job is limited to other hosts"
    if name in request.barred:
        return "it lately refused the job, or the job was vacated from it"
    stay_seconds = cost.CLOSING_SECONDS if request.restores else CAUTION * board.prices.seconds(newcomer.claim_bytes)
    return board.door(name, request.uid, stay_seconds)


class Placing:
    """`kept` are hosts whose promised memory is closed even to a task that claims none."""

    def __init__(
        self, board: ProjectedState, request: Request, kept: Collection[str] = (), own: Collection[str] = ()
    ) -> None:
        self._board, self._request, self._kept, self._own = board, request, kept, own
        self._placed: Counter[str] = Counter()
        self._prices: dict[str, dict[tuple[object, ...], float]] = {}  # by host, until a task is put there

    def obstacle(self, newcomer: Newcomer, name: str) -> str | None:
        board, joins = self._board, self._request.joins and name not in self._board.guaranteed
        if closed := door(board, self._request, newcomer, name):
            return closed
        if newcomer.gpus and newcomer.gpus > board.gpus[name]:
            return f"it has {max(0, board.gpus[name])} of {board.hosts[name].gpus} GPUs free"
        # What joins a job is let past those that wait, since they may be waiting for that very job to end.
        if newcomer.gpus and not joins and newcomer.gpus > board.gpus[name] - board.promised_gpus[name]:
            return "its GPUs are kept for a job that waits"
        if not board.hosts[name].fresh:
            return "its monitor is silent" if newcomer.claim_bytes else None
        if need_bytes(newcomer) > board.room[name]:
            return f"it has {format_size(max(0, board.room[name]))} of memory to spare"
        heeds = not joins and (newcomer.claim_bytes or name in self._kept)
        if heeds and need_bytes(newcomer) > board.room[name] - board.promised_bytes[name]:
            return "its memory is kept for a job that waits"
        return None

    def terms(self, newcomer: Newcomer, name: str) -> cost.CostTerms:
        board, siblings = self._board, self._placed[name]
        terms = board.terms(name, newcomer.load, max(newcomer.memory_bytes, newcomer.claim_bytes))
        company = cost.company(
            board.hosts[name],
            board.load[name],
            terms.cpu,
            at_home=name == newcomer.origin,
            foreign=bool(self._own) and name not in self._own,
            siblings=siblings,
            stacked=siblings // board.cores(name) if newcomer.is_rank else 0,
        )
        return cost.CostTerms(*terms[:6], company + cost.YOUTH * board.youth(name) * terms.crowding)

    def place(self) -> list[Decision] | None:
        """Changes the board only if all have found a host."""
        decisions: list[Decision] = []
        spared = self._spared()
        for newcomer in self._request.newcomers:
            if (
                name := (self._choose(newcomer, spared) if spared else None) or self._choose(newcomer, frozenset())
            ) is None:
                for earlier, decision in zip(self._request.newcomers, decisions, strict=False):
                    self._count(earlier, decision.host, -1)
                return None
            decisions.append(Decision(newcomer.id, name, self._sentence(newcomer, name)))
            self._count(newcomer, name, 1)
        return decisions

    def _spared(self) -> frozenset[str]:
        """Tasks of unknown size could fill every host, and then nothing else would start. So the roomiest are left out.

        Once the tasks have been measured, those that fit move there.
        """
        board, newcomers = self._board, self._request.newcomers
        unknown = sum(not (one.claim_bytes or one.is_rank) and one.computes for one in newcomers)
        if unknown < 2 or self._own or any(one.hosts for one in newcomers):
            return frozenset()
        roomy = []
        for name in self._fitting(newcomers[0], None, unknown + 1):
            if (unknown := unknown - ceil(board.room[name] / UNKNOWN_BYTES)) < 0:
                return frozenset()
            roomy.append(name)
        return frozenset(sorted(roomy, key=lambda name: -board.room[name])[: int(SPARED * len(roomy))])

    def _choose(self, newcomer: Newcomer, spared: frozenset[str]) -> str | None:
        board = self._board
        home = [name for name in (newcomer.origin,) if name in board.hosts and not self.obstacle(newcomer, name)]
        if home and not newcomer.computes:
            return home[0]
        names = chain(
            (name for name in home if board.hosts[name].fresh),
            self._fitting(newcomer, frozenset(self._own), _HOSTS_PRICED) if self._own else (),
            self._fitting(newcomer, newcomer.hosts, _HOSTS_PRICED + len(spared)),
        )
        shape = newcomer.load, newcomer.memory_bytes, newcomer.claim_bytes, newcomer.origin, newcomer.is_rank

        def price(name: str) -> float:
            if shape not in (prices := self._prices.setdefault(name, {})):
                prices[shape] = sum(self.terms(newcomer, name))
            return prices[shape]

        if (best := min((name for name in names if name not in spared), key=price, default=None)) or spared:
            return best
        # A host whose monitor is silent is a last resort, and only if the user has pointed at it.
        named = sorted(newcomer.hosts) if newcomer.hosts and len(newcomer.hosts) == 1 else home
        return next((name for name in named if name in board.hosts and not self.obstacle(newcomer, name)), None)

    def _fitting(self, newcomer: Newcomer, only: frozenset[str] | None, count: int) -> Iterator[str]:
        """The cheapest hosts, as far as that many which have none of the request's tasks yet."""
        if need_bytes(newcomer) > self._board.most_room:
            return
        for name in self._board.open_hosts(self._request.uid, only):
            if not self.obstacle(newcomer, name):
                yield name
                if not (count := count - (name not in self._placed)):
                    return

    def _count(self, newcomer: Newcomer, name: str, sign: int) -> None:
        board = self._board
        self._prices.pop(name, None)
        board.room[name] -= sign * max(newcomer.claim_bytes, newcomer.memory_bytes)
        board.spare[name] -= sign * newcomer.memory_bytes
        board.gpus[name] -= sign * newcomer.gpus
        if newcomer.computes:
            board.add_load(name, sign * newcomer.load)
            self._placed[name] += sign

    def _sentence(self, newcomer: Newcomer, name: str) -> str:
        verb = "Restoring" if self._request.restores else "Starting"
        if not newcomer.computes:
            return f"{verb} the launcher {newcomer.id} on {name}."
        share = self._board.share(name, newcomer.load)
        return f"{verb} {newcomer.id} on {name}, where it should get {share:.2f} of a core."
