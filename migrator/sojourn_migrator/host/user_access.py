"""Decides whether this host admits a user. Each start and arrival is checked anew, so changes apply at once."""

import asyncio
import logging
import time

from sojourn.background import spawn
from sojourn.errors import SojournError, explain
from sojourn.membership.members import Members, Role
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.record import User
from sojourn_migrator.host.availability import Availability
from sojourn_migrator.inspection.user_helper import check_access
from sojourn_migrator.linux.account_check import UNKNOWN_ADDRESS
from sojourn_migrator.messages import user_helper

log = logging.getLogger(__name__)
CHECK_SECONDS = 5.0
MAX_CHECKS = 64  # how many users can be checked at the same time
_SETTINGS_WAIT_SECONDS = 2.0


class UserAccess:
    """Checks users against this host's accounts, allowed groups, PAM rules and sshd, in a user helper process."""

    def __init__(self, availability: Availability, host: str, members: Members) -> None:
        self._availability, self._host, self._members = availability, host, members
        self._checks: dict[User, asyncio.Task[Reason | None]] = {}

    async def refusal(self, user: User) -> Reason | None:
        """Return why this host does not admit a user, or None if it does.

        A host that cannot tell admits nobody but root. Concurrent calls for one user share a single check.
        """
        if user.uid == 0:
            return None
        if user not in self._checks:
            if len(self._checks) >= MAX_CHECKS:
                return self._undecided(user, f"it is checking {MAX_CHECKS} other users already")
            self._checks[user] = spawn(self._check(user))
        return await asyncio.shield(self._checks[user])

    async def _check(self, user: User) -> Reason | None:
        try:
            denial = await self._find_denial(user)
        finally:
            del self._checks[user]
        if denial is None:
            return None
        if not denial.certain:
            return self._undecided(user, denial.cause)
        reason = Reason(ReasonCode.NOT_ADMITTED, f"{self._host} does not admit {user.name}: {denial.cause}.")
        log.info("%s", reason.message)
        return reason

    async def _find_denial(self, user: User) -> user_helper.AccessDenial | None:
        began = time.monotonic()
        while not self._availability.has_settings:  # A host that has only just joined has no settings yet.
            if time.monotonic() - began > _SETTINGS_WAIT_SECONDS:
                return user_helper.AccessDenial("the balancer has not sent its settings yet", certain=False)
            await asyncio.sleep(0.05)
        try:
            allowed_groups = self._availability.settings.allowed_groups
            return await check_access(user_helper.CheckAccess(user, allowed_groups, self._client(user), CHECK_SECONDS))
        except (SojournError, OSError) as error:
            no_answer = f"its directory server, or a PAM module, gave no answer within {CHECK_SECONDS:g} s"
            cause = no_answer if time.monotonic() - began >= CHECK_SECONDS else f"the check failed ({explain(error)})"
            return user_helper.AccessDenial(cause, certain=False)

    def _client(self, user: User) -> str | None:
        """Return the name or address of the host where the user typed the command, or None if that is this host."""
        if user.submit_host == self._host:
            return None
        migrators = (one for one in self._members.listed(user.submit_host) if one.role is Role.MIGRATOR)
        return next((one.address or one.host for one in migrators), UNKNOWN_ADDRESS)

    def _undecided(self, user: User, cause: str) -> Reason:
        message = f"{self._host} cannot tell whether it admits {user.name}: {cause}."
        log.warning("%s", message)
        return Reason(ReasonCode.ADMISSION_UNKNOWN, message)
