"""What this Sojourn can do that its first release could not, and why a move is refused when another part cannot.

An older destination or keeper ignores a field that it does not know, and would drop the task's state without a word.
So each lists its features by name, and a move that needs one is made only if all of its parts have it.
"""

from collections.abc import Awaitable, Mapping
from typing import TypeVar

from sojourn.errors import ErrorKind, SojournError
from sojourn.model.reasons import Reason, ReasonCode
from sojourn_migrator import supplements

R = TypeVar("R")
Names = frozenset[str]
Needs = Mapping[str, str]  # by feature, a clause that says what the task has

OWN: Names = supplements.NAMES  # a name never changes, and is never given to anything else


async def listed(asking: Awaitable[R], of_first_release: R) -> R:
    """Return the answer to a request for features. The first release has none, and refuses the request."""
    try:
        return await asking
    except SojournError as error:
        if error.kind is not ErrorKind.REFUSED:
            raise
        return of_first_release


def of_images(names: tuple[str, ...]) -> Needs:
    """Return the needs of a dump that holds these supplements."""
    return dict.fromkeys(names, "")


def against_host(needs: Needs, offered: Names, host: str) -> list[Reason]:
    problem = f"The Sojourn on {host} is too old to restore that."
    remedy = f"Upgrade {host}, or choose a host that is upgraded."
    return [Reason(ReasonCode.OLDER_HOST, f"{state} {problem} {remedy}") for state in _lacking(needs, offered)]


def against_keeper(needs: Needs, offered: Names) -> list[Reason]:
    problem = "The task was started or last moved before this host's upgrade, and its keeper cannot save that."
    remedy = "It can move at a moment when it has no such state."
    return [Reason(ReasonCode.OLDER_KEEPER, f"{state} {problem} {remedy}") for state in _lacking(needs, offered)]


def _lacking(needs: Needs, offered: Names) -> list[str]:
    return [
        f"It needs the feature {name!r}" + (f": {clause.rstrip('.')}." if clause else ".")
        for name, clause in sorted(needs.items())
        if name not in offered
    ]
