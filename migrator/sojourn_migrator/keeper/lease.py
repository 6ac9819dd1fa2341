"""Freezes a task that has `--restart` when its lease from the balancer expires, even if the migrator is dead."""

import asyncio
import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from sojourn.system.libc import libc
from sojourn_migrator.keeper.freezer import Holds
from sojourn_migrator.linux import syscalls
from sojourn_migrator.messages.keeper import LEASE_HOLD

_POLL_SECONDS = 0.2


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _sleep_until(moment: float) -> None:
    """Sleep by CLOCK_BOOTTIME, which runs during a suspend, so that an overdue sleep ends as the host wakes."""
    timespec = (ctypes.c_long * 2)(*divmod(int(moment * 1e9), 10**9))
    libc.clock_nanosleep(time.CLOCK_BOOTTIME, syscalls.TIMER_ABSTIME, timespec, None)


class Lease:
    """Enforces a task's lease from a thread of its own, so that no other work of the keeper's can delay the freeze."""

    def __init__(self, holds: Holds, has_begun: Callable[[], bool], is_dumped: Callable[[], bool]) -> None:
        self._holds, self._has_begun, self._is_dumped = holds, has_begun, is_dumped
        self._until = 0.0
        self._lock = threading.Lock()
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def is_valid(self) -> bool:
        return _now() < self._until

    def extend(self, until: float) -> None:
        self._until = until
        self._enforce()

    async def wait_until_valid(self, within_seconds: float) -> bool:
        deadline = _now() + within_seconds
        while not self.is_valid and _now() < deadline:
            await asyncio.sleep(0.002)
        return self.is_valid

    def _enforce(self) -> None:
        """Place or lift the lease's hold.

        While a held task is being dumped, the hold is only recorded: CRIU has thawed the cgroup, and needs it to stay
        thawed.
        """
        with self._lock:
            holds, is_valid = self._holds, self.is_valid
            if not self._has_begun():
                return
            if self._is_dumped() and holds.names:
                holds.names.update(() if is_valid else [LEASE_HOLD])
            elif is_valid:
                holds.lift(LEASE_HOLD)
            else:
                holds.place(LEASE_HOLD)

    def _watch(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with suppress(OSError):  # When the host wakes from a suspend, this thread must run before the task does.
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), -20)
            os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
        while True:
            _sleep_until(min(self._until, _now() + _POLL_SECONDS) if self.is_valid else _now() + _POLL_SECONDS)
            with suppress(OSError):  # The task has ended, and its cgroup is being removed.
                self._enforce()
