"""The Debian system that every guest starts from. mmdebstrap builds it once, from the machine's own mirror."""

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
PYTHON = (3, 11)  # the Python version of the Debian suite
KERNEL, INITRD = "vmlinuz", "boot/initrd"
_SUITE = "bookworm"
_PACKAGES = (
    "linux-image-amd64 tiny-initramfs kmod systemd-sysv dbus libpam-systemd python3 python3-venv iproute2 nftables "
    "e2fsprogs fuse3 procps nfs-kernel-server netbase"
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
    """Return the image's folder. Its name contains a hash of the recipe, so a changed recipe builds a new image."""
    return CACHE / f"{_SUITE}-{hashlib.sha256(repr(_RECIPE).encode()).hexdigest()[:12]}"


def ensure_built() -> None:
    # Keep other users out, because the image has set-uid programs that nobody updates.
    CACHE.mkdir(0o700, parents=True, exist_ok=True)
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
    # In their own namespaces, mmdebstrap's processes and mounts disappear however it ends.
    unshare = ["unshare", "--mount", "--pid", "--mount-proc", "--kill-child"]
    with log.open("w") as output:
        try:
            failed = subprocess.run(
                [*unshare, "mmdebstrap", "--mode=root", *_RECIPE, draft, *_mirror()],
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
    """Return the machine's Debian mirror, which is recognised by its -updates suite.

    If there is none, return an empty list, and mmdebstrap uses its default.
    """
    listing = processes.check(["apt-get", "update", "--print-uris"], "ask apt for its mirror")
    match = re.search(r"^'(\S+/debian)/dists/\w+-updates/InRelease'", listing, re.MULTILINE)
    return [match[1]] if match else []
