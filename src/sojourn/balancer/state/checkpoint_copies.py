"""Knows which of the recorded copies of checkpoints cannot be used, and which are not needed.

This module has no clock: the caller passes `now`.
"""

from collections.abc import Callable, Iterable

from sojourn.model.tasks import Checkpoint, TaskInfo

_LIST_SECONDS = 10.0  # A host's list of its files may be this old when it arrives, and so may lack a newer copy.
Copy = tuple[str, str]  # a checkpoint's digest, and a host


class CheckpointCopies:
    """`unusable` has the copies that are damaged, have vanished or have been discarded."""

    def __init__(self) -> None:
        self.unusable: set[Copy] = set()
        self._known_since: dict[Copy, float] = {}

    def watch(self, tasks: Iterable[TaskInfo], now: float) -> None:
        """Note the new copies of these tasks' checkpoints, and forget all other checkpoints."""
        copies = [(one.digest, host) for task in tasks for one in task.checkpoints for host in one.hosts]
        self._known_since = {copy: self._known_since.get(copy, now) for copy in copies}
        digests = {digest for digest, _ in copies}
        self.unusable = {copy for copy in self.unusable if copy[0] in digests}

    def record_made(self, copy: Copy, now: float) -> None:
        self.unusable.discard(copy)
        self._known_since[copy] = now

    def record_list(self, host: str, digests: set[str], now: float) -> None:
        """Take the copies that a host's list of its files leaves out to have vanished."""
        expected = (
            copy for copy, since in self._known_since.items() if copy[1] == host and now - since > _LIST_SECONDS
        )
        self.unusable.update(copy for copy in expected if copy[0] not in digests)

    def is_surplus(self, checkpoint: Checkpoint, host: str, answers: Callable[[str], bool]) -> bool:
        """Return whether two hosts that answer have whole copies, and come before this host in the record."""
        whole = [one for one in checkpoint.hosts if answers(one) and (checkpoint.digest, one) not in self.unusable]
        return host in checkpoint.hosts[2:] and len(whole) >= 2 and host not in whole[:2]
