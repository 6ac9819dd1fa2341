"""The configuration as a running daemon has it. A file that turns wrong is reported, and the last right one stays."""

import logging
from pathlib import Path

from msgspec.structs import replace

from sojourn.config import paths, schema
from sojourn.errors import SojournError
from sojourn.system import atomic_file

log = logging.getLogger(__name__)


class Reloader:
    def __init__(self, path: Path | None, *, is_balancers: bool = True) -> None:
        self._is_balancers = is_balancers
        self._path = path or paths.CONFIG_FILE
        self._loaded = self._seen = atomic_file.stamp(self._path)
        self.config = schema.load(path)
        self.complaint: str | None = None

    def refresh(self) -> bool:
        """Says whether it has changed. A file is read once two calls have found it the same, so never half saved."""
        earlier, self._seen = self._seen, atomic_file.stamp(self._path)
        if self._seen != earlier or self._seen == self._loaded:
            return False
        self._loaded, old = self._seen, self.config
        try:
            if self._seen and not self._seen[1]:  # as a full disk leaves it
                raise SojournError(f"{self._path} is empty; if that is meant, put a comment in it.")
            new = schema.load(self._path)
        except SojournError as error:
            self.complaint = f"{error} The earlier configuration stays in force."
            log.error("%s", self.complaint)
            return False
        network = replace(old.network, together=new.network.together)  # pods have been built with the rest
        self.config = replace(new, local=old.local, network=network)
        if self._is_balancers:  # no other daemon uses these
            self.config = replace(self.config, balancer=old.balancer, feeds=old.feeds)
        self.complaint = None
        log.info("%s has been read again.", self._path)
        if self.config != new:
            self.complaint = (
                f"What {self._path} changes in [local], [network], [balancer] or [feeds] waits for a restart."
            )
            log.warning("%s", self.complaint)
        return True
