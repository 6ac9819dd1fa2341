"""A ledger, a dispatcher and a crew, opened and closed together. Each way in has one."""

import os
import resource
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace

from sojourn.packets.autoscaler import Autoscaler
from sojourn.packets.dispatcher import Dispatcher, Handling
from sojourn.packets.frames import Setup
from sojourn.packets.ledger import Ledger
from sojourn.packets.scaling_policy import WorkerLimits
from sojourn.packets.worker_launcher import WorkerLauncher

_SPARE_FILES = 128  # that workers' sockets leave to the rest of the main program


@dataclass(frozen=True)
class Work:
    identity: bytes  # a ledger that was made with another is refused
    title: str
    shown: tuple[str, ...]  # as each worker's command, in `sojourn ps`
    setup: Setup
    environment: Mapping[bytes, bytes]


@dataclass(frozen=True)
class Options:
    ledger: str | os.PathLike[str] | None
    name: str | None
    terms: WorkerLimits
    handling: Handling


class Pool:
    def __init__(self, work: Work, options: Options) -> None:
        name = options.name or f"packets-{os.getpid()}"
        hiring = WorkerLauncher(name, work.shown, work.environment, isolated=work.setup.style != "call")
        sockets = max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_FILES, 1)
        terms = replace(options.terms, max_workers=min(options.terms.max_workers, sockets))
        with ExitStack() as stack:
            ledger = Ledger(options.ledger)
            stack.callback(ledger.close)
            with ledger.guarded():
                ledger.claim(work.identity, work.title)
            self.dispatcher = Dispatcher(ledger, work.setup, options.handling)
            stack.callback(self.dispatcher.close)
            self.crew = Autoscaler(self.dispatcher, hiring, terms)
            stack.callback(self.crew.close)
            self.close = stack.pop_all().close
