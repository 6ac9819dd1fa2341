"""The operating systems that a guest can run."""

from dataclasses import dataclass

from sojourn.errors import ErrorKind, SojournError
from sojourn_testbed.base.layout import Layout

_SERVER = (
    "linux-image-amd64 tiny-initramfs kmod systemd-sysv dbus libpam-systemd python3 python3-venv iproute2 nftables "
    "e2fsprogs fuse3 procps nfs-kernel-server netbase"
)
_WORKSTATION = (
    f"{_SERVER} udev login network-manager firewalld systemd-oomd autofs sssd-common sssd-proxy libnss-sss libpam-sss "
    "libnss-extrausers"
)
_SELINUX = "selinux-policy-default policycoreutils selinux-utils"


@dataclass(frozen=True)
class System:
    """Describes what one guest system is built from."""

    suite: str
    python: str  # the version of the suite's Python
    packages: str
    is_workstation: bool = False  # It has udev, NetworkManager, firewalld, systemd-oomd, autofs, sssd and swap.
    has_selinux: bool = False


_SYSTEMS = {
    "debian12": System("bookworm", "3.11", _SERVER),
    "debian13": System("trixie", "3.13", _WORKSTATION, is_workstation=True),
    "debian13-selinux": System("trixie", "3.13", f"{_WORKSTATION} {_SELINUX}", is_workstation=True, has_selinux=True),
}


def named(name: str) -> System:
    if name not in _SYSTEMS:
        raise SojournError(f"There is no system {name!r}. Use one of: {', '.join(_SYSTEMS)}.", ErrorKind.USAGE)
    return _SYSTEMS[name]


def save(layout: Layout, host: str, name: str) -> None:
    (layout.record(host) / "system").write_text(name)


def of(layout: Layout, host: str) -> System:
    return named((layout.record(host) / "system").read_text())
