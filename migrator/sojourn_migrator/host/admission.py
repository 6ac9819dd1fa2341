"""Decides whether a task may start or arrive on this host."""

from collections.abc import Iterator

from sojourn.membership.members import Members
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.selectors import host_matches
from sojourn.model.tasks import TaskSpec
from sojourn_migrator.home import support
from sojourn_migrator.host.availability import Availability
from sojourn_migrator.host.user_access import UserAccess


class Admission:
    """Checks a start or an incoming move against the host's availability, and against its rules for users."""

    def __init__(self, availability: Availability, host: str, members: Members) -> None:
        self._availability, self._host = availability, host
        self.access = UserAccess(availability, host, members)

    @property
    def gpu_count(self) -> int:
        return self._availability.current.gpus

    def refusals(self, spec: TaskSpec) -> Iterator[Reason]:
        """Yield the refusals that are known at once. `access.refusal` is separate, since it can take seconds."""
        current = self._availability.current
        if not self._availability.is_open_to(spec.user.uid):
            yield Reason(ReasonCode.HOST_CLOSED, f"{self._host} is {current.state}. {current.cause}")
        if not host_matches(self._host, spec.hosts):
            yield Reason(ReasonCode.HOST_EXCLUDED, f"The job's --hosts leaves out {self._host}.")
        if spec.home and (spec.undo or spec.home.host != self._host) and (problem := support.problem()):
            yield Reason(ReasonCode.NO_FUSE, f"{self._host} cannot mount the files of {spec.home.host}. {problem}")
