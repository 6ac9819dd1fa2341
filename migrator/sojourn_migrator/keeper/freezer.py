"""What holds a copy still: the freezer."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from sojourn.model.reasons import Reason
from sojourn.system.cgroups import Cgroup


class Holds:
    """A task runs only while this is empty, so lifting one reason never wakes a task that has another."""

    def __init__(self, cgroup: Cgroup) -> None:
        self._cgroup = cgroup
        self._turn = threading.RLock()  # a lease has a thread of its own
        self.names: set[str] = set()
        self.reasons: tuple[Reason, ...] = ()  # for those that the user did not ask for

    def place(self, name: str) -> None:
        with self._turn:
            self._cgroup.write("cgroup.freeze", 1)
            self.names.add(name)

    def lift(self, name: str) -> None:
        with self._turn:
            if name in self.names:
                self.names.remove(name)
                self.apply()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Thaws a task that tracing keeps still meanwhile."""
        try:
            if self.names:
                self._cgroup.write("cgroup.freeze", 0)
            yield
        finally:
            if self.names:
                self.apply()

    def apply(self) -> None:
        with self._turn:
            self._cgroup.write("cgroup.freeze", int(bool(self.names)))
