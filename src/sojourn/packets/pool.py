"""The worker pool that each interface (Python, `sojourn map` and `sojourn packets`) runs its packets on."""

import os
import resource
from collections.abc import Mapping
from contextlib import ExitStack

from msgspec.structs import replace

from sojourn.model.record import Record
from sojourn.packets.autoscaler import Autoscaler
from sojourn.packets.dispatcher import Dispatcher, RetryPolicy
from sojourn.packets.frames import Setup
from sojourn.packets.ledger import Ledger
from sojourn.packets.scaling_policy import WorkerLimits
from sojourn.packets.worker_launcher import WorkerLauncher

_SPARE_FILES = 128  # file descriptors that the workers' sockets leave for the rest of the main program


class WorkSpec(Record, frozen=True):
    """Describes what a pool's workers run, and identifies that work in the ledger."""

    identity: bytes  # A ledger that was made with another identity is refused.
    title: str
    shown_command: tuple[str, ...]  # what `sojourn ps` shows as each worker's command
    setup: Setup
    environment: Mapping[bytes, bytes]


class PoolSettings(Record, frozen=True):
    """Holds the user's options for a pool."""

    ledger: str | os.PathLike[str] | None
    name: str | None
    limits: WorkerLimits
    retry_policy: RetryPolicy


class WorkerPool:
    """Opens and closes a ledger, a dispatcher and an autoscaler together."""

    def __init__(self, work: WorkSpec, options: PoolSettings) -> None:
        name = options.name or f"packets-{os.getpid()}"
        launcher = WorkerLauncher(name, work.shown_command, work.environment, isolated=work.setup.style != "call")
        sockets = max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_FILES, 1)
        limits = replace(options.limits, max_workers=min(options.limits.max_workers, sockets))
        with ExitStack() as stack:
            ledger = Ledger(options.ledger)
            stack.callback(ledger.close)
            with ledger.translating_errors():
                ledger.claim(work.identity, work.title)
            self.dispatcher = Dispatcher(ledger, work.setup, options.retry_policy)
            stack.callback(self.dispatcher.close)
            self.autoscaler = Autoscaler(self.dispatcher, launcher, limits)
            stack.callback(self.autoscaler.close)
            self.close = stack.pop_all().close
