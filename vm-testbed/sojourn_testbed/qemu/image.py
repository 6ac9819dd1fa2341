"""The Debian system that every guest starts from. mmdebstrap builds it once, from the mirror that the machine uses."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from sojourn.errors import SojournError
from sojourn_testbed.base import processes

CACHE = Path("/var/cache/sojourn-testbed")
PYTHON = (3, 11)  # the suite's
KERNEL, INITRD = "vmlinuz", "boot/initrd"
_SUITE = "bookworm"
_PACKAGES = (
    "linux-image-amd64 tiny-initramfs kmod systemd-sysv dbus libpam-systemd python3 python3-venv iproute2 nftables "
    "procps nfs-kernel-server netbase"
)
# Four fifths of the kernel's package are for hardware that no guest has.
_MODULES = "/lib/modules/*/kernel"
_LEFT_OUT = (
    "/usr/share/doc/*",
    "/usr/share/man/*",
    "/usr/share/locale/*",
    f"{_MODULES}/sound/*",
    f"{_MODULES}/drivers/*",
)
_DRIVERS = (
    "virtio/*",
    "block/*",
    "net/virtio_net.ko",
    "net/net_failover.ko",
    "net/veth.ko",
    "net/tun.ko",
    "net/vxlan/*",
    "input/evdev.ko",
    "input/misc/uinput.ko",
    "infiniband/core/*",
)
_MAKE_INITRD = (
    f"mktirfs -o /{INITRD} -m no -M no --include-modules=virtio_pci,virtio_blk,crc32c_generic,ext4 $(ls /lib/modules)"
)
_RECIPE = (
    "--variant=apt",
    "--architectures=amd64",
    f"--include={_PACKAGES}",
    *(f"--dpkgopt=path-exclude={pattern}" for pattern in _LEFT_OUT),
    *(f"--dpkgopt=path-include={_MODULES}/drivers/{pattern}" for pattern in _DRIVERS),
    f"--customize-hook=chroot \"$1\" sh -c '{_MAKE_INITRD}'",
    _SUITE,
)
_BUILD_SECONDS = 1800


def folder() -> Path:
    """Named for its recipe, so that a change to that makes a new one."""
    return CACHE / f"{_SUITE}-{hashlib.sha256(repr(_RECIPE).encode()).hexdigest()[:12]}"


def provide() -> None:
    CACHE.mkdir(0o700, parents=True, exist_ok=True)  # closed, for it has set-uid programs that nobody updates
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder().exists():
            _build()


def _build() -> None:
    if not shutil.which("mmdebstrap", path=processes.ENVIRONMENT["PATH"]):
        raise SojournError("Building the guests' system needs mmdebstrap. Install Debian's package of that name.")
    draft, log = CACHE / "draft", CACHE / "build.log"
    shutil.rmtree(draft, ignore_errors=True)
    print("Building the guests' system. That takes a few minutes, once.", file=sys.stderr)
    # However it ends, its processes and mounts go with their namespaces.
    apart = ["unshare", "--mount", "--pid", "--mount-proc", "--kill-child"]
    with log.open("w") as output:
        try:
            failed = subprocess.run(
                [*apart, "mmdebstrap", "--mode=root", *_RECIPE, draft, *_mirror()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | processes.ENVIRONMENT,
                umask=0o022,
                timeout=_BUILD_SECONDS,
                check=False,
            ).returncode
        except subprocess.TimeoutExpired:
            raise SojournError(f"The guests' system was not built within {_BUILD_SECONDS} s. See {log}.") from None
    if failed:
        raise SojournError(f"mmdebstrap could not build the guests' system. See {log}.")
    draft.rename(folder())


def _mirror() -> list[str]:
    """Only a mirror has an -updates suite. If the machine uses none, mmdebstrap has a default."""
    listing = processes.check(["apt-get", "update", "--print-uris"], "ask apt for its mirror")
    found = re.search(r"^'(\S+/debian)/dists/\w+-updates/InRelease'", listing, re.MULTILINE)
    return [found[1]] if found else []
