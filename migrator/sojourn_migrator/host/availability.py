"""Whether this host is up, owned, closed or draining, and by whose word."""

import logging
import time
from math import inf
from pathlib import Path

from msgspec import field
from msgspec.structs import replace

from sojourn.config import hours
from sojourn.config.reloader import Reloader
from sojourn.config.schema import ACCESS_MARGIN_SECONDS
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import commands
from sojourn.model.hosts import HostAvailability, HostSettings, HostState
from sojourn.model.record import Record, User
from sojourn.text import format_duration
from sojourn_migrator.host import owner_activity
from sojourn_migrator.linux import accounts
from sojourn_migrator.storage.journal import Journal

log = logging.getLogger(__name__)
IDLE_SECONDS = 600.0
LEAVING_SECONDS = 5.0  # after `give-back`, in which its own keys do not take the host again
ACCESS_SECONDS = 60.0  # beyond the vacate time, unless access_within says
_AGAIN_SECONDS = 60.0


class Overrides(Record, frozen=True):
    """What outlasts the migrator, and a reboot."""

    drained_by: str | None = None
    taken_by: tuple[int, ...] = ()
    active_at: dict[int, float] = field(default_factory=dict)
    rules: HostSettings | None = None  # the balancer's, as last heard


class Availability:
    def __init__(self, reloader: Reloader, folder: Path) -> None:
        self._reloader, self._host = reloader, reloader.config.local.name
        journal = Journal(folder, Overrides)
        self._entry, self._marks = next(iter(journal.recover()), (journal.entry("marks"), Overrides()))
        self._presence = owner_activity.OwnerActivity()
        self._presence.active_at |= self._marks.active_at
        self._deaf_until = 0.0
        self._hours: tuple[HostSettings, float, float, float] = (
            HostSettings(),
            inf,
            inf,
            -inf,
        )  # and when they were worked out
        self._group: tuple[str | None, int | None, float] = None, None, -inf
        self._names: dict[int, str] = {}
        self.going_down = False
        self.standing = HostAvailability()

    @property
    def rules(self) -> HostSettings:
        """The balancer's file wins where it sets a key, so that one edit there is enough."""
        return (self._marks.rules or HostSettings()).over(self._reloader.config.rules(self._host))

    @property
    def informed(self) -> bool:
        return self._marks.rules is not None

    def welcomes(self, uid: int) -> bool:
        state = self.standing.state
        return state is HostState.UP or (state is HostState.OWNED and uid in self.standing.present)

    async def learn(self, rules: HostSettings) -> bool:
        if changed := rules != self._marks.rules:
            await self._amend(rules=rules)
            await self.refresh()
        return changed

    async def mark(self, user: User, ask: commands.SetAvailability) -> str:
        if ask.action in ("drain", "undrain") and user.uid != 0:
            raise SojournError(f"Only root may {ask.action} a host.", ErrorKind.REFUSED)
        if user.uid != 0 and user.uid not in self._marks.taken_by and not await self._is_owner(user):
            problem = f"{user.name} is not among the owners of {self._host}."
            raise SojournError(f"{problem} Root can add them to its `owners` in sojourn.toml.", ErrorKind.REFUSED)
        if ask.action == "take":
            await self._amend(taken_by=tuple({*self._marks.taken_by, user.uid}))
        elif ask.action == "give-back":
            self._deaf_until = time.time() + LEAVING_SECONDS
            self._presence.active_at.clear()
            await self._amend(taken_by=(), active_at={})
        else:
            await self._amend(drained_by=user.name if ask.action == "drain" else None)
        log.info("%s has said %s.", user.name, ask.action)
        await self.refresh()
        return f"{self._host} is {self.standing.state}. {self.standing.cause or ''}".strip()

    async def refresh(self) -> bool:
        """Says whether the balancer should hear of it at once."""
        rules, vacate = self.rules, float(self._reloader.config.jobs.vacate_time)
        active, gid = await self._active(rules), await self._priority_gid(rules.priority_group)
        present = tuple(sorted({*self._marks.taken_by, *active}))
        for uid in set(present) - self._names.keys():
            self._names[uid] = (await accounts.name_of(uid) if uid != owner_activity.NOBODY else None) or "somebody"
        now, complaint = time.time(), self._reloader.complaint
        closes_at, opens_at = self._closing(rules, now)
        if rules.priority_group and gid is None:
            complaint = complaint or f"It knows no group {rules.priority_group}, so nobody has priority there."
        if rules.access_within is not None and rules.access_within < vacate + ACCESS_MARGIN_SECONDS:
            complaint = complaint or "Its own jobs.vacate_time is too long for the balancer's access_within."
        state, cause = self._state(rules, active, opens_at if closes_at <= now else None)
        if cause is None and closes_at < inf:
            cause = f"It closes {_when(closes_at)}."
        access = max(rules.access_within or vacate + ACCESS_SECONDS, vacate + ACCESS_MARGIN_SECONDS)
        earlier, self.standing = (
            self.standing,
            HostAvailability(
                state,
                cause,
                present,
                None if closes_at == inf else max(0.0, closes_at - now),
                self.going_down,
                rules.speed or 1.0,
                gpus=rules.gpus or 0,
                priority_group=rules.priority_group or None,
                priority_gid=gid,
                access_seconds=access if gid is not None else None,
                vacate_seconds=vacate,
                complaint=complaint,
            ),
        )
        if state is not earlier.state:
            log.info("%s", f"{self._host} is {state}. {cause or ''}".strip())
        return replace(earlier, closes_in_seconds=self.standing.closes_in_seconds) != self.standing

    def _state(self, rules: HostSettings, active: list[int], opens_at: float | None) -> tuple[HostState, str | None]:
        def names(uids: list[int] | tuple[int, ...]) -> str:
            return " and ".join(self._names.get(uid, "somebody") for uid in uids)

        if self.going_down:
            return HostState.DRAINING, "It is shutting down, or going to sleep."
        if self._marks.drained_by:
            return HostState.DRAINING, "It takes no task until `sojourn undrain`."
        if opens_at is not None:
            return HostState.CLOSED, "Its hours never open it." if opens_at == inf else f"It opens {_when(opens_at)}."
        if self._marks.taken_by:
            return HostState.OWNED, f"It was taken by {names(self._marks.taken_by)}, until `sojourn give-back`."
        if active:
            idle = format_duration(rules.idle_time or IDLE_SECONDS)
            return HostState.OWNED, f"It is in use by {names(active)}, and opens after {idle} without input."
        return HostState.UP, None

    async def _active(self, rules: HostSettings) -> list[int]:
        now, seen = time.time(), self._presence.active_at
        if owner_activity.has_seat() if rules.yield_to_owner is None else rules.yield_to_owner:
            self._presence.look()
        else:
            self._presence.close()
            seen.clear()
        idle_seconds = rules.idle_time or IDLE_SECONDS
        for uid in [uid for uid, when in seen.items() if when < max(now - idle_seconds, self._deaf_until)]:
            del seen[uid]
        kept = self._marks.active_at
        if seen.keys() != kept.keys() or any(when - kept[uid] > idle_seconds / 4 for uid, when in seen.items()):
            await self._amend(active_at=dict(seen))
        return sorted(seen)

    def _closing(self, rules: HostSettings, now: float) -> tuple[float, float]:
        of, closes_at, opens_at, worked_out_at = self._hours
        if of != rules or now >= opens_at or not 0 <= now - worked_out_at < _AGAIN_SECONDS:
            time.tzset()
            try:
                closes_at, opens_at = hours.next_closing(hours.parse(rules.closed or (), rules.timezone), now)
            except ValueError as error:  # the balancer's host knows a zone that this one does not
                log.error("The hours cannot be kept: %s.", error)
            self._hours = rules, closes_at, opens_at, now
        return closes_at, opens_at

    async def _priority_gid(self, name: str | None) -> int | None:
        known, gid, looked_at = self._group
        if name != known or (name and time.monotonic() - looked_at > _AGAIN_SECONDS):
            found = await accounts.gid_of(name) if name else None
            gid = gid if found is None and name == known else found  # a directory server's outage takes no right away
            self._group = name, gid, time.monotonic()
        return gid

    async def _is_owner(self, user: User) -> bool:
        for owner in self.rules.owners or ():
            if (
                await accounts.gid_of(owner[1:]) in (user.gid, *user.groups)
                if owner[0] == "@"
                else owner in (user.name, str(user.uid))
            ):
                return True
        return False

    async def _amend(self, **changes: object) -> None:
        self._marks = replace(self._marks, **changes)
        await self._entry.write(self._marks)


def _when(moment: float) -> str:
    return time.strftime("on %a at %H:%M %Z", time.localtime(moment))
