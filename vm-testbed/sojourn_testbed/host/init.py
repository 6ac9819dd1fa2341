"""Builds the namespaces of a host or of the site, and leaves a process behind that holds them.

Run it as `python -m sojourn_testbed.host.init TESTBED HOST`. Its standard error closes once everything is built, and is
empty on success. Nothing is mounted until the process has a new, private mount namespace.
"""

import os
import signal
import socket
import stat
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from sojourn.config.paths import CRIU_FOLDER
from sojourn.errors import SojournError, explain
from sojourn_testbed.base import linux
from sojourn_testbed.base.installation import Installation
from sojourn_testbed.base.layout import INIT, PATH, ROOT, SITE, Layout
from sojourn_testbed.host import disk

_DISK_SIZE = "4G"
_MACHINE = Path("/run/machine")  # where the machine's root is mounted while a host boots
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "fuse", "userfaultfd", "loop-control", "net/tun")
_DEVICE_LINKS = {
    "ptmx": "pts/ptmx",
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
}


def _build_site(layout: Layout) -> None:
    for host in layout.hosts():
        linux.mount(host, layout.disk(host), "tmpfs", f"size={_DISK_SIZE},mode=755")
        for part in ("upper", "work", "root"):
            (layout.disk(host) / part).mkdir()


def _build_host(layout: Layout, host: str) -> None:
    # Resolve the machine's symbolic links now, because after pivot_root they would lead into the host.
    installation, hosts, bare = Installation.find(), layout.hosts(), layout.is_bare
    host_folder, shared, criu = (
        Path(f"{_MACHINE}{path.resolve()}") for path in (layout.record(host), layout.shared, CRIU_FOLDER)
    )
    upper, work, root = (layout.disk(host) / part for part in ("upper", "work", "root"))
    first_boot = not any(upper.iterdir())

    linux.mount(host, root, "overlay", f"lowerdir=/,upperdir={upper},workdir={work}")
    linux.mount("run", root / "run", "tmpfs", "mode=755")
    (old_root := Path(f"{root}{_MACHINE}")).mkdir()
    linux.pivot_root(root, old_root)  # CRIU and setns() use the mount namespace's root, which chroot would not change.

    socket.sethostname(host)
    _mount_kernel_folders()
    _mount_devices()
    if first_boot:
        disk.populate(host, hosts, host_folder, bare=bare)
    installation.mount(_MACHINE)
    installation.add_commands()
    if criu.is_dir() and not bare:
        linux.bind(criu, CRIU_FOLDER, read_only=True)
    linux.mount("testbeds", ROOT, "tmpfs", "mode=755")  # This hides the keys and the other testbeds.
    linux.bind(shared, layout.shared)
    linux.detach(_MACHINE)
    _MACHINE.rmdir()
    linux.mount("", "/", flags=linux.MS_SHARED | linux.MS_REC)  # Make all mounts shared, as systemd does.


def _mount_kernel_folders() -> None:
    linux.mount("proc", "/proc", "proc")
    Path("/proc/sys/kernel/ns_last_pid").write_text("999")  # On a real host, too, booting uses up the low PIDs.
    linux.mount("sysfs", "/sys", "sysfs")
    linux.bind(_MACHINE / "sys/fs/cgroup", "/sys/fs/cgroup")
    Path("/run/boot_id").write_text(f"{uuid.uuid4()}\n")
    linux.bind("/run/boot_id", "/proc/sys/kernel/random/boot_id", read_only=True)


def _mount_devices() -> None:
    linux.mount("dev", "/dev", "tmpfs", "mode=755")
    for name in _DEVICES:
        with suppress(FileNotFoundError):
            original, device = (_MACHINE / "dev" / name).stat(), Path("/dev", name)
            device.parent.mkdir(exist_ok=True)
            os.mknod(device, stat.S_IFCHR, original.st_rdev)
            # udev also opens /dev/fuse to all users.
            device.chmod(0o666 if name == "fuse" else stat.S_IMODE(original.st_mode))
    for name, target in _DEVICE_LINKS.items():
        Path("/dev", name).symlink_to(target)
    linux.mount("devpts", "/dev/pts", "devpts", "newinstance,ptmxmode=666,mode=620,gid=5")
    linux.mount("shm", "/dev/shm", "tmpfs", "mode=1777")


def _become_idle_init() -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # This setting survives exec, and makes the kernel reap every orphan.
    null = os.open("/dev/null", os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)
    os.set_inheritable(2, False)  # Standard error stays open if exec fails, and closes if it succeeds.
    os.execvpe("sleep", ["sleep", "infinity"], {"PATH": PATH})


def main(layout: Layout, host: str) -> None:
    os.umask(0o022)
    if host != SITE:
        # The disks are mounted in the site's mount namespace.
        linux.setns(os.open(f"/proc/{layout.init_pid(SITE)}/ns/mnt", os.O_RDONLY))
        linux.unshare("pid", "uts", "ipc", "time")
        # Vary the uptimes, so that a move can lead to a longer or a shorter one.
        days = int(host[1:]) % 3 * 10 + int(host[1:])
        Path("/proc/self/timens_offsets").write_text(f"monotonic {days * 86400} 0\nboottime {days * 86400} 0\n")
    linux.unshare("net", "mnt")
    linux.mount("", "/", flags=linux.MS_PRIVATE | linux.MS_REC)
    if os.fork():
        os._exit(0)
    (layout.cgroup / host / INIT).enter()
    if host == SITE:
        _build_site(layout)
    else:
        _build_host(layout, host)
    _become_idle_init()


if __name__ == "__main__":
    try:
        main(Layout(sys.argv[1]), sys.argv[2])
    except (OSError, SojournError) as error:
        sys.exit(explain(error))
