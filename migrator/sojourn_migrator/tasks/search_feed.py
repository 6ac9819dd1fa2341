"""Passes the findings of the host's search of system folders on to one task's keeper."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from sojourn.background import best_effort, spawn
from sojourn.errors import SojournError, UnhandledRequest
from sojourn.model.record import User
from sojourn_migrator.host_writes.shared_search import SharedSearch, SharedSearches
from sojourn_migrator.messages.file_view import FileView
from sojourn_migrator.messages.keeper import WatchEntries


class SearchFeed:
    """`choose` comes before the pod is built, and `begin` once its keeper answers."""

    def __init__(self, searches: SharedSearches, call: Callable[[WatchEntries], Awaitable[None]]) -> None:
        self._searches, self._call = searches, call
        self._search: SharedSearch | None = None
        self._told = 0  # the number of the last finding that the keeper has

    @property
    def searched_points(self) -> tuple[bytes, ...]:
        return self._search.searched_points if self._search else ()

    def choose(self, user: User, view: FileView | None) -> None:
        self._search = self._searches.for_task(user, view) if view else None

    async def begin(self) -> None:
        if self._search:
            self._search.followers.add(self._on_findings)
        await self.pass_on()

    async def pass_on(self) -> None:
        if self._search:
            findings, number = await self._search.findings_after(self._told)
            if findings.entries or findings.incomplete_points:
                with suppress(UnhandledRequest):  # An older keeper makes its own search.
                    await self._call(findings)
            self._told = max(self._told, number)

    def end(self) -> None:
        if self._search:
            self._search.followers.discard(self._on_findings)
        self._search = None

    def _on_findings(self) -> None:
        spawn(best_effort(self.pass_on(), SojournError))
