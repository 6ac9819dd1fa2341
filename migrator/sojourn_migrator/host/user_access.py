"""Whether this host admits a user. It is asked afresh for each start and arrival, so a change counts at once."""

import asyncio
import logging
import time

from sojourn.background import spawn
from sojourn.errors import SojournError, explain
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.record import User
from sojourn_migrator.host.availability import Availability
from sojourn_migrator.inspection.user_helper import vet
from sojourn_migrator.messages import user_helper

log = logging.getLogger(__name__)
CHECK_SECONDS = 5.0
MAX_CHECKS = 64  # at once, each for another user
_RULES_SECONDS = 2.0


class UserAccess:
    def __init__(self, door: Availability, host: str) -> None:
        self._door, self._host = door, host
        self._checks: dict[User, asyncio.Task[Reason | None]] = {}

    async def refusal(self, user: User) -> Reason | None:
        """A host that cannot tell admits nobody but root. The tasks that come together share one check."""
        if user.uid == 0:
            return None
        if user not in self._checks:
            if len(self._checks) >= MAX_CHECKS:
                return self._undecided(user, f"it is checking {MAX_CHECKS} other users already")
            self._checks[user] = spawn(self._check(user))
        return await asyncio.shield(self._checks[user])

    async def _check(self, user: User) -> Reason | None:
        try:
            objection = await self._objection(user)
        finally:
            del self._checks[user]
        if objection is None:
            return None
        if not objection.certain:
            return self._undecided(user, objection.cause)
        reason = Reason(ReasonCode.NOT_ADMITTED, f"{self._host} does not admit {user.name}: {objection.cause}.")
        log.info("%s", reason.message)
        return reason

    async def _objection(self, user: User) -> user_helper.AccessDenial | None:
        began = time.monotonic()
        while not self._door.informed:  # on a host that has only just joined
            if time.monotonic() - began > _RULES_SECONDS:
                return user_helper.AccessDenial("it has never had its rules from the balancer", certain=False)
            await asyncio.sleep(0.05)
        try:
            return await vet(user_helper.CheckAccess(user, self._door.rules.allowed_groups, CHECK_SECONDS))
        except (SojournError, OSError) as error:
            silence = f"its directory server, or a PAM module, gave no answer within {CHECK_SECONDS:g} s"
            timed_out = time.monotonic() - began >= CHECK_SECONDS
            return user_helper.AccessDenial(
                silence if timed_out else f"the check broke down ({explain(error)})", certain=False
            )

    def _undecided(self, user: User, cause: str) -> Reason:
        message = f"{self._host} cannot tell whether it admits {user.name}: {cause}."
        log.warning("%s", message)
        return Reason(ReasonCode.ADMISSION_UNKNOWN, message)
