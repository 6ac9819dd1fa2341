"""Reloads the configuration file while a daemon runs."""

import logging
from pathlib import Path

from msgspec.structs import replace

from sojourn.config import paths, schema
from sojourn.errors import SojournError
from sojourn.system import atomic_file

log = logging.getLogger(__name__)


class Reloader:
    """Holds a daemon's current configuration. If the file becomes invalid, the last valid configuration stays."""

    def __init__(self, path: Path | None, *, for_balancer: bool = True) -> None:
        self._for_balancer = for_balancer
        self._path = path or paths.CONFIG_FILE
        self._loaded = self._seen = atomic_file.change_stamp(self._path)
        self.config = schema.load(path)
        self.warning: str | None = None  # Why the file on disk is not fully in force, for `sojourn hosts`.

    def refresh(self) -> bool:
        """Reload the file if it has changed, and return whether it was reloaded.

        The file is read only once two calls in a row have found it the same, so a half-saved file is never read.
        """
        earlier, self._seen = self._seen, atomic_file.change_stamp(self._path)
        if self._seen != earlier or self._seen == self._loaded:
            return False
        self._loaded, old = self._seen, self.config
        try:
            if self._seen and not self._seen[1]:  # Saving to a full disk leaves an empty file.
                raise SojournError(f"{self._path} is empty; if that is meant, put a comment in it.")
            new = schema.load(self._path)
        except SojournError as error:
            self.warning = f"{error} The earlier configuration stays in force."
            log.error("%s", self.warning)
            return False
        # Existing pods were built with the other keys of [network], so those keys need a restart.
        network = replace(old.network, together=new.network.together)
        self.config = replace(new, local=old.local, network=network)
        if self._for_balancer:  # Only the balancer uses these tables, and it reads them only when it starts.
            self.config = replace(self.config, balancer=old.balancer, feeds=old.feeds)
        self.warning = None
        log.info("%s has been read again.", self._path)
        if self.config != new:
            tables = "[local], [network], [balancer] or [feeds]"
            self.warning = f"A change to {tables} in {self._path} waits for a restart."
            log.warning("%s", self.warning)
        return True
