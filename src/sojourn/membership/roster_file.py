"""What a daemon has learned of the members beyond their list, and must still know after a restart."""

import logging
from pathlib import Path

import msgspec
from msgspec.structs import replace

from sojourn.errors import SojournError, explain, too_new
from sojourn.model.hosts import JoinedHost
from sojourn.model.record import HostName, Record
from sojourn.system import atomic_file

log = logging.getLogger(__name__)
FORMAT_VERSION = 1


class Moved(Record, frozen=True):
    listed: str  # the address that this one replaces. Once the list gives another, the list is right again
    address: str


class RosterFile(Record, frozen=True):
    format: int = FORMAT_VERSION
    term: int = 0
    moved: dict[str, Moved] = msgspec.field(default_factory=dict)  # by host
    revoked: frozenset[str] = frozenset()
    barred: frozenset[str] = frozenset()
    joined: dict[HostName, JoinedHost] = msgspec.field(default_factory=dict)


def load(path: Path) -> RosterFile:
    try:
        lore = msgspec.json.decode(path.read_bytes(), type=RosterFile)
    except FileNotFoundError:
        return RosterFile()
    except (OSError, msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise SojournError(
            f"{path} cannot be read: {explain(error)}. Remove it; the balancer tells it all again."
        ) from None
    if lore.format > FORMAT_VERSION:
        raise too_new(path, lore.format, FORMAT_VERSION)
    return lore


def save(path: Path, lore: RosterFile) -> None:
    try:
        atomic_file.put(path, msgspec.json.encode(replace(lore, format=FORMAT_VERSION), order="deterministic"))
    except OSError as error:
        log.error("What has been learned of the members holds only until a restart: %s.", explain(error))
