"""The Debian systems that guests start from. mmdebstrap builds each once, from the machine's own mirror."""

import fcntl
import hashlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from sojourn.errors import SojournError
from sojourn_testbed.base import processes
from sojourn_testbed.base.installation import PREFIX
from sojourn_testbed.qemu.systems import System

CACHE = Path("/var/cache/sojourn-testbed")
KERNEL, INITRD = "vmlinuz", "boot/initrd"
# Four fifths of the kernel's package are for hardware that no guest has. Debian 13 has the modules below /usr.
_MODULES = "*/lib/modules/*/kernel"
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
    "net/virtio_net.ko*",
    "net/net_failover.ko*",
    "net/veth.ko*",
    "net/tun.ko*",
    "net/vxlan/*",
    "input/evdev.ko*",
    "input/misc/uinput.ko*",
    "infiniband/core/*",
)
# The modules are unpacked, because tiny-initramfs cannot load compressed ones.
_MAKE_INITRD = (
    'find /lib/modules -name "*.ko.xz" -exec unxz {} + && depmod $(ls /lib/modules) && '
    f"mktirfs -o /{INITRD} -m no -M no --include-modules=virtio_pci,virtio_blk,crc32c_generic,ext4 $(ls /lib/modules)"
)
_WHEEL_PLATFORMS = ("manylinux2014_x86_64", "manylinux_2_28_x86_64", "manylinux_2_34_x86_64")
_BUILD_SECONDS = 1800


def folder(system: System) -> Path:
    """Return the image's folder. Its name contains a hash of the recipe, so a changed recipe builds a new image."""
    digest = hashlib.sha256(repr((_recipe(system), _dependencies())).encode()).hexdigest()
    return CACHE / f"{system.suite}-{digest[:12]}"


def site_packages(system: System) -> Path:
    """Return the folder in a guest that has Sojourn's dependencies, as built for the guest's own Python."""
    return PREFIX / f"lib/python{system.python}/site-packages"


def ensure_built(system: System) -> None:
    # Keep other users out, because the image has set-uid programs that nobody updates.
    CACHE.mkdir(0o700, parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder(system).exists():
            _build(system)


def _recipe(system: System) -> tuple[str, ...]:
    return (
        "--variant=apt",
        "--architectures=amd64",
        f"--include={system.packages} xz-utils",
        *(f"--dpkgopt=path-exclude={pattern}" for pattern in _LEFT_OUT),
        *(f"--dpkgopt=path-include={_MODULES}/drivers/{pattern}" for pattern in _DRIVERS),
        f"--customize-hook=chroot \"$1\" sh -c '{_MAKE_INITRD}'",
        f'--customize-hook=chroot "$1" python3 -m venv --without-pip {PREFIX}',
        system.suite,
    )


def _dependencies() -> list[str]:
    """Return Sojourn's dependencies, each at the version that this installation has."""
    required = (line for line in importlib.metadata.requires("sojourn") or () if "extra ==" not in line)
    names = (re.split(r"[^\w.-]", line)[0] for line in required)
    return [f"{name}=={importlib.metadata.version(name)}" for name in names]


def wheel_options(system: System) -> list[str]:
    """Return the options with which pip chooses wheels for a guest, instead of for this machine."""
    return [f"--python-version={system.python}", "--only-binary=:all:", *map("--platform={}".format, _WHEEL_PLATFORMS)]


def _build(system: System) -> None:
    if not shutil.which("mmdebstrap", path=processes.ENVIRONMENT["PATH"]):
        raise SojournError("Building the guests' system needs mmdebstrap. Install Debian's package of that name.")
    draft, log = CACHE / "draft", CACHE / "build.log"
    shutil.rmtree(draft, ignore_errors=True)
    print(f"Building a guest's system from Debian {system.suite}. That takes a few minutes, once.", file=sys.stderr)
    # In their own namespaces, mmdebstrap's processes and mounts disappear however it ends.
    unshare = ["unshare", "--mount", "--pid", "--mount-proc", "--kill-child"]
    packages = site_packages(system)
    pip = [sys.executable, "-m", "pip", "install", "--no-compile", f"--target={draft}{packages}"]
    steps = {
        "mmdebstrap": [*unshare, "mmdebstrap", "--mode=root", *_recipe(system), str(draft), *_mirror()],
        "pip": [*pip, *wheel_options(system), *_dependencies()],
        "Python": ["chroot", str(draft), "python3", "-m", "compileall", "-q", str(packages)],
    }
    with log.open("w") as output:
        for name, command in steps.items():
            try:
                failed = subprocess.run(
                    command,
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
                raise SojournError(f"{name} could not build the guests' system. See {log}.")
    draft.rename(folder(system))


def _mirror() -> list[str]:
    """Return the machine's Debian mirror, which is recognised by its -updates suite.

    If there is none, return an empty list, and mmdebstrap uses its default.
    """
    listing = processes.check(["apt-get", "update", "--print-uris"], "ask apt for its mirror")
    match = re.search(r"^'(\S+/debian)/dists/\w+-updates/InRelease'", listing, re.MULTILINE)
    return [match[1]] if match else []
