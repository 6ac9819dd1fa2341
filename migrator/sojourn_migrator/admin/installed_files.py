"""What `init` or `join` has added to this host, so that `leave` removes that and nothing else.

Each thing is written down before it is added, so one that was interrupted can be undone too.
"""

import fcntl
import os
from enum import StrEnum

import msgspec
from msgspec.structs import replace

from sojourn.config.paths import CRIU_FOLDER, STATE_FOLDER
from sojourn.errors import ErrorKind, SojournError, explain, too_new
from sojourn.model.record import Record
from sojourn.system.atomic_file import put

FILE = STATE_FOLDER / "installed.json"
FORMAT_VERSION = 1


class Stage(StrEnum):
    """How far a change of membership has got with the balancer."""

    SETTLED = "settled"
    ENROLLING = "enrolling"  # it may have listed this host
    LEAVING = "leaving"  # it may have revoked this host's keys
    LET_GO = "let-go"  # it has


class Added(Record, frozen=True):
    format: int = FORMAT_VERSION
    stage: Stage = Stage.SETTLED
    criu: bool = False
    users: frozenset[str] = frozenset()
    links: dict[str, str] = msgspec.field(default_factory=dict)  # and their targets
    units: frozenset[str] = frozenset()
    settings: str = ""  # at the end of the configuration
    running: str = ""  # what the daemons were last started with
    outdated: frozenset[int] = frozenset()  # their PIDs, while they have yet to be restarted by hand


class Inventory:
    """There is one at a time on a host, for the life of its process."""

    def __init__(self) -> None:
        os.umask(0o022)
        STATE_FOLDER.mkdir(parents=True, exist_ok=True)
        try:
            fcntl.flock(os.open(STATE_FOLDER, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SojournError(
                "Another `sojourn init`, `join` or `leave` is running here.", ErrorKind.REFUSED
            ) from None
        try:
            self.added = msgspec.json.decode(FILE.read_bytes(), type=Added)
        except FileNotFoundError:
            self.added = Added(criu=not CRIU_FOLDER.exists())
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            problem = f"{FILE} is damaged: {explain(error)}."
            raise SojournError(f"{problem} Remove it; `sojourn leave` will then keep the users and links.") from None
        if self.added.format > FORMAT_VERSION:
            raise too_new(FILE, self.added.format, FORMAT_VERSION)

    def note(self, **changes: object) -> None:
        self.added = replace(self.added, **changes)
        put(FILE, msgspec.json.encode(self.added, order="deterministic"))
