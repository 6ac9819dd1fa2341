"""The few hosts that are worth pricing for a move, found once for all tasks that are about alike."""

from collections.abc import Hashable
from typing import NamedTuple

from sojourn.policy.cost import CLOSING_SECONDS, LOAD_MARGIN
from sojourn.policy.projected_state import ProjectedState
from sojourn.policy.snapshot import Task

_ROOMY_HOSTS, _MOST_HOSTS = 8, 64


class Entry(NamedTuple):
    price: float  # for each unit of a task's load
    sure_price: float  # with the host at its heaviest
    name: str
    busy: bool  # with moves


def rough_load(task: Task) -> float:
    return max(0.1, round(task.load, 1))


class Shortlists:
    def __init__(self, board: ProjectedState) -> None:
        self._board = board
        self._lists: dict[Hashable, list[Entry]] = {}

    def of(self, task: Task) -> list[Entry]:
        """The cheapest first. Any of them may still have an obstacle."""
        board, load, size_bytes = self._board, rough_load(task), 1 << task.memory_bytes.bit_length() >> 1
        who = task.uid if board.is_present(task.uid) else None
        kind = board.hosts[task.host].instructions
        key = (
            load,
            size_bytes,
            task.claim_bytes,
            who,
            kind,
            task.hosts,
            task.barred,
            task.gang and (task.gang, task.host),
        )
        if (found := self._lists.get(key)) is None:
            found = self._lists[key] = sorted(
                self._entry(name, load, size_bytes) for name in self._names(task, size_bytes)
            )
        return found

    def forget(self) -> None:
        """After a move. That frees no room at once, so an empty list stays empty."""
        self._lists = {key: found for key, found in self._lists.items() if not found}

    def _names(self, task: Task, size_bytes: int) -> list[str]:
        """Tasks of one list differ in size by up to twice, and each needs room for up to twice its own."""
        board, names, roomy, has_busy = self._board, [], 0, False
        least_bytes, kind = max(size_bytes, task.claim_bytes), board.hosts[task.host].instructions
        for name in board.open_hosts(task.uid, task.hosts) if least_bytes <= board.most_room else ():
            busy = board.moving[name] >= board.snapshot.moves_per_host
            if (busy and has_busy) or (room := board.room[name] - board.promised_bytes[name]) < least_bytes:
                continue
            if name in task.barred or not kind <= board.hosts[name].instructions:
                continue
            if board.is_closing(name, CLOSING_SECONDS) or (task.gang and board.stacks(task, name)):
                continue
            names.append(name)
            if room >= 4 * size_bytes:
                roomy, has_busy = roomy + (not busy), has_busy or busy
            if roomy == _ROOMY_HOSTS or len(names) == _MOST_HOSTS:
                break
        return names

    def _entry(self, name: str, load: float, size_bytes: int) -> Entry:
        board = self._board
        heaviest = board.terms(name, load, size_bytes, board.hosts[name].load_peak + LOAD_MARGIN)
        busy = board.moving[name] >= board.snapshot.moves_per_host
        return Entry(sum(board.terms(name, load, size_bytes)) / load, sum(heaviest) / load, name, busy)
