"""Reads and writes roster.json, which keeps what a daemon has learned about the members across restarts."""

import logging
from pathlib import Path

import msgspec
from msgspec import field
from msgspec.structs import replace

from sojourn.errors import SojournError, explain, format_too_new
from sojourn.model.hosts import JoinedHost
from sojourn.model.record import HostName, Record
from sojourn.system import atomic_file

log = logging.getLogger(__name__)
FORMAT_VERSION = 1


class LearnedAddress(Record, frozen=True):
    """The address at which a host was found, in place of the address under which it is listed."""

    listed: str  # The listed address. Once the host is listed under another, the learned address is ignored.
    address: str


class RosterFile(Record, frozen=True):
    """The contents of roster.json: the balancer's `Roster`, and the highest leadership term that was heard of."""

    format: int = FORMAT_VERSION
    term: int = 0
    # The learned addresses, by host.
    addresses: dict[str, LearnedAddress] = field(default_factory=dict, name="moved")
    revoked: frozenset[str] = frozenset()
    blocked: frozenset[str] = field(default=frozenset(), name="barred")
    joined: dict[HostName, JoinedHost] = field(default_factory=dict)


def load(path: Path) -> RosterFile:
    try:
        roster = msgspec.json.decode(path.read_bytes(), type=RosterFile)
    except FileNotFoundError:
        return RosterFile()
    except (OSError, msgspec.DecodeError, RecursionError, UnicodeError) as error:
        advice = "Remove it; the balancer will send the roster again."
        raise SojournError(f"{path} cannot be read: {explain(error)}. {advice}") from None
    if roster.format > FORMAT_VERSION:
        raise format_too_new(path, roster.format, FORMAT_VERSION)
    return roster


def save(path: Path, roster: RosterFile) -> None:
    try:
        atomic_file.write(path, msgspec.json.encode(replace(roster, format=FORMAT_VERSION), order="deterministic"))
    except OSError as error:
        log.error("The roster cannot be saved, so its changes last only until a restart: %s.", explain(error))
