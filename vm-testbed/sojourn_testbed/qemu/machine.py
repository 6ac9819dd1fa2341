"""Starts a guest's QEMU, in a network namespace and a cgroup of its own.

As a program, `python -m sojourn_testbed.qemu.machine TESTBED HOST PROCESSOR` enters both and then execs QEMU.
"""

import os
import shutil
import sys

from sojourn.errors import SojournError
from sojourn_testbed.base import linux, processes
from sojourn_testbed.base.layout import INIT, PATH, Layout
from sojourn_testbed.host import network
from sojourn_testbed.qemu import guest_disk, image, systems

_QEMU = "qemu-system-x86_64"
_PROCESSOR = "max"
_MEMORY = "1G"
# Emulated Python is about twenty times slower, and would miss deadlines that no real host misses. QEMU therefore gets
# slowed clocks, by which the guest's processor appears this many times faster.
SLOWDOWN = 8
_FAKETIME = "/usr/lib/x86_64-linux-gnu/faketime/libfaketimeMT.so.1"
# Skip the kernel's self-tests and hardening, which under emulation slow down the boot and every process.
_KERNEL_OPTIONS = (
    "root=/dev/vda rootfstype=ext4 rw console=ttyS0 panic=-1 quiet systemd.show_status=error "
    "mitigations=off no5lvl init_on_alloc=0 cryptomgr.notests tsc=reliable no_timer_check net.ifnames=0"
)


def require_qemu() -> None:
    if not shutil.which(_QEMU, path=PATH) or not os.path.exists(_FAKETIME):
        raise SojournError("The qemu backend needs an x86-64 machine with Debian's qemu-system-x86 and libfaketime.")


def start(layout: Layout, host: str, processor: str | None) -> None:
    """Start QEMU, and return once it has created its network links. The guest has not booted yet."""
    (layout.cgroup / host / INIT).create()
    command = [sys.executable, "-I", "-m", "sojourn_testbed.qemu.machine", layout.name, host, processor or _PROCESSOR]
    processes.check(command, f"start {host}")


def _arguments(layout: Layout, host: str, processor: str) -> list[str]:
    system = systems.of(layout, host)
    options = [
        ("-accel", "tcg"),
        ("-cpu", processor),
        ("-m", _MEMORY),
        ("-display", "none"),
        ("-kernel", f"{image.folder(system)}/{image.KERNEL}"),
        ("-initrd", f"{image.folder(system)}/{image.INITRD}"),
        ("-append", _KERNEL_OPTIONS + " security=selinux" * system.has_selinux),
        ("-chardev", f"file,id=console,append=on,path={layout.logs}/{host}-console.log"),
        ("-serial", "chardev:console"),
        # Data that the guest has written to disk survives QEMU in the machine's page cache. The guest's own cache is
        # lost.
        ("-drive", f"file={guest_disk.file(layout, host)},format=raw,if=virtio,cache=unsafe"),
    ]
    if system.is_workstation:
        options.append(("-drive", f"file={guest_disk.swap_file(layout, host)},format=raw,if=virtio,cache=unsafe"))
    for tap, card in ((network.CARD_TAP, f",mac={network.mac_of(host)}"), (network.AGENT_TAP, "")):
        options.append(("-netdev", f"tap,id={tap},ifname={tap},script=no,downscript=no"))
        options.append(("-device", f"virtio-net-pci,netdev={tap},romfile={card}"))
    for folder in (layout.shared, layout.logs):
        options.append(("-virtfs", f"local,path={folder},mount_tag={folder.name},security_model=passthrough"))
    return ["-nodefaults", "-no-user-config", "-no-reboot", "-daemonize", *(word for pair in options for word in pair)]


def _become_qemu(layout: Layout, host: str, processor: str) -> None:
    linux.unshare("net", "mnt")
    linux.mount("", "/", flags=linux.MS_SLAVE | linux.MS_REC)
    linux.mount("shm", "/dev/shm", "tmpfs")  # libfaketime leaves files in /dev/shm when it is killed.
    (layout.cgroup / host / INIT).enter()
    os.umask(0o022)
    clocks = {"LD_PRELOAD": _FAKETIME, "FAKETIME": f"+0 x{1 / SLOWDOWN}", "NO_FAKE_STAT": "1", "FAKE_UTIME": "0"}
    os.execvpe(_QEMU, [_QEMU, *_arguments(layout, host, processor)], os.environ | clocks)


if __name__ == "__main__":
    _become_qemu(Layout(sys.argv[1]), sys.argv[2], sys.argv[3])
