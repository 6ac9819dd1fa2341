"""The names of a testbed's folders, cgroups and addresses.

This module changes nothing, and must import quickly for `exec`.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from sojourn.errors import ErrorKind, SojournError
from sojourn.system.cgroups import Cgroup

ROOT = Path("/var/lib/sojourn-testbed")
SITE = "site"
SITE_ADDRESS = "10.77.0.254"
BALANCER_HOST = "h1"
ROLES = ("balancer", "monitor", "migrator")
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# The cgroups below a host's. Only LOAD is capped and measured. PROBE is for inspecting a host without adding load.
INIT, KEEPERS, PROBE = "init", "keepers", "probe"
LOAD, OWNER, TASKS = "load", "load/owner", "load/sojourn"


def number_of(host: str) -> int:
    return int(host.removeprefix("h"))


def address_of(host: str) -> str:
    return f"10.77.0.{number_of(host)}"


def roles_of(host: str) -> list[str]:
    return [role for role in ROLES if role != "balancer" or host == BALANCER_HOST]


def user_of(role: str) -> str:
    return "root" if role == "migrator" else f"sojourn-{role}"


def require_root() -> None:
    if os.geteuid() != 0:
        raise SojournError("The testbed makes and enters namespaces, which needs root. Run it with sudo.")


@dataclass(frozen=True)
class Layout:
    """Locates the folders, cgroups and init processes of the testbed with this name."""

    name: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", self.name):
            advice = "Use up to 64 letters, digits, dots, dashes and underscores."
            raise SojournError(f"{self.name!r} cannot name a testbed. {advice}", ErrorKind.USAGE)

    @property
    def folder(self) -> Path:
        return ROOT / self.name

    @property
    def shared(self) -> Path:
        return self.folder / "shared"

    @property
    def logs(self) -> Path:
        return self.folder / "logs"

    @property
    def cgroup(self) -> Cgroup:
        return Cgroup(f"sojourn-testbed-{self.name}")

    @property
    def guests_mark(self) -> Path:
        return self.folder / "guests"

    @property
    def has_guests(self) -> bool:
        """Return whether the hosts are QEMU guests."""
        return self.guests_mark.exists()

    @property
    def bare_mark(self) -> Path:
        return self.folder / "bare"

    @property
    def is_bare(self) -> bool:
        """Return whether the hosts started outside any cluster, so that `sojourn init` and `join` can form one."""
        return self.bare_mark.exists()

    def record(self, host: str) -> Path:
        """Return the folder for a host's keys, settings and other state that outlasts a crash, besides its disk."""
        return self.folder / "hosts" / host

    def disk(self, host: str) -> Path:
        """Return the mount point of a host's disk, which is mounted only in the site's namespace."""
        return self.folder / "disks" / host

    def hosts(self) -> list[str]:
        try:
            return sorted(os.listdir(self.folder / "hosts"), key=number_of)
        except FileNotFoundError:
            raise SojournError(f"The testbed {self.name} is not up. Start it with `sojourn-testbed up`.") from None

    def require(self, host: str) -> None:
        require_root()
        if host not in (hosts := self.hosts()):
            message = f"The testbed {self.name} has no host {host}. It has {', '.join(hosts)}."
            raise SojournError(message, ErrorKind.USAGE)

    def running(self, host: str) -> bool:
        return (self.cgroup / host / INIT).populated()

    def init_pid(self, host: str) -> int:
        """Return the PID of the process that holds the namespaces of a host or of the site. For a guest, it is QEMU."""
        for pid in (self.cgroup / host / INIT).processes():
            return pid
        self.hosts()  # This raises an error if the testbed is not up.
        if host == SITE or not self.running(SITE):
            raise SojournError(f"The testbed {self.name} has died. Remove it with `sojourn-testbed down`.")
        raise SojournError(f"{host} has crashed. Bring it back with `sojourn-testbed boot {host}`.")
