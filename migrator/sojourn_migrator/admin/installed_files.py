"""Records what `init` or `join` has added to this host, so that `leave` removes that and nothing else.

Each item is recorded before it is added, so that an interrupted command can be undone too.
"""

import fcntl
import os
from enum import StrEnum
from typing import TypedDict, Unpack

import msgspec
from msgspec import field
from msgspec.structs import replace

from sojourn.config.paths import CRIU_FOLDER, STATE_FOLDER
from sojourn.errors import ErrorKind, SojournError, explain, format_too_new
from sojourn.model.record import Record
from sojourn.system.atomic_file import write

FILE = STATE_FOLDER / "installed.json"
FORMAT_VERSION = 1


class MembershipStage(StrEnum):
    """How far a `join` or `leave` has got with the balancer, so that an interrupted one can be continued."""

    SETTLED = "settled"  # No change of membership is under way.
    ENROLLING = "enrolling"  # The balancer may have listed this host.
    LEAVING = "leaving"  # The balancer may have revoked this host's keys.
    REVOKED = "let-go"  # The balancer has revoked this host's keys.


class InstalledItems(Record, frozen=True):
    """The content of installed.json, which lists all that `init` and `join` have added to this host."""

    format: int = FORMAT_VERSION
    stage: MembershipStage = MembershipStage.SETTLED
    # CRIU's folder did not exist before, so `leave` removes it.
    created_criu_folder: bool = field(default=False, name="criu")
    users: frozenset[str] = frozenset()
    links: dict[str, str] = msgspec.field(default_factory=dict)  # each symlink's target, by its path
    units: frozenset[str] = frozenset()
    settings: str = ""  # the text that was appended to the configuration file
    running: str = ""  # a hash of the units, Sojourn, CRIU and settings that the daemons were last started with
    outdated: frozenset[int] = frozenset()  # the PIDs of daemons that still have to be restarted by hand
    folders: frozenset[str] = frozenset()  # the folders that were created for the files of `power_settings`
    selinux_module: str = ""  # the text of the SELinux policy module, or "incomplete" while that is being installed


class _Changes(TypedDict, total=False):
    """The fields of `InstalledItems` that can change after the file has been created."""

    stage: MembershipStage
    users: frozenset[str]
    links: dict[str, str]
    units: frozenset[str]
    settings: str
    running: str
    outdated: frozenset[int]
    folders: frozenset[str]
    selinux_module: str


class HostInventory:
    """Reads and updates installed.json.

    Creating one takes a lock until the process exits, so only one `init`, `join` or `leave` runs on a host at a time.
    """

    def __init__(self) -> None:
        os.umask(0o022)
        STATE_FOLDER.mkdir(parents=True, exist_ok=True)
        try:
            fcntl.flock(os.open(STATE_FOLDER, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            problem = "Another `sojourn init`, `join` or `leave` is running here."
            raise SojournError(problem, ErrorKind.REFUSED) from None
        try:
            self.added = msgspec.json.decode(FILE.read_bytes(), type=InstalledItems)
        except FileNotFoundError:
            self.added = InstalledItems(created_criu_folder=not CRIU_FOLDER.exists())
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            problem = f"{FILE} is damaged: {explain(error)}."
            raise SojournError(f"{problem} Remove it; `sojourn leave` will then keep the users and links.") from None
        if self.added.format > FORMAT_VERSION:
            raise format_too_new(FILE, self.added.format, FORMAT_VERSION)

    def record(self, **changes: Unpack[_Changes]) -> None:
        """Change these fields of the record, and write the file. With no changes, only write the file."""
        self.added = replace(self.added, **changes)
        write(FILE, msgspec.json.encode(self.added, order="deterministic"))
