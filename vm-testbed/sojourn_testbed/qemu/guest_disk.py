"""Builds a guest's disk from the base system, the host's own files, and copies of this Sojourn and its CRIU.

The work is done by `python -m sojourn_testbed.qemu.guest_disk TESTBED HOST`, in a mount namespace of its own.
"""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from sojourn.config.paths import CRIU_FOLDER
from sojourn.errors import SojournError
from sojourn_testbed.base import agent_link, launch, linux, processes
from sojourn_testbed.base.installation import PREFIX, Installation, package_folders
from sojourn_testbed.base.layout import OWNER, SITE, Layout, roles_of
from sojourn_testbed.host import disk, network
from sojourn_testbed.qemu import image, systems, workstation

_SIZE = "4G"
_SWAP_BYTES = 512 << 20
_LOGIN_CONTEXT = "unconfined_u:unconfined_r:unconfined_t:s0-s0:c0.c1023"  # that of root's ssh login
_MACHINE = Path("/run/machine")
_UNITS = Path("/etc/systemd/system")
_MASKED_UNITS = (
    "getty.target timers.target systemd-journal-catalog-update.service ldconfig.service systemd-sysusers.service "
    "nfs-blkmap.service rpcbind.service rpcbind.socket rpc-statd.service rpc-statd-notify.service"
)


def file(layout: Layout, host: str) -> Path:
    return layout.record(host) / "disk.ext4"


def swap_file(layout: Layout, host: str) -> Path:
    return layout.record(host) / "swap"


def require_portable() -> None:
    """Check that this CRIU can be copied into a guest, which has no network to install one from."""
    if not Path(json.loads((CRIU_FOLDER / "choice.json").read_text())["command"][0]).is_relative_to(CRIU_FOLDER):
        raise SojournError("Guests need the CRIU that `sojourn setup` fetches, but this machine uses a system CRIU.")


def make(layout: Layout, host: str) -> None:
    if systems.of(layout, host).is_workstation:
        with swap_file(layout, host).open("w") as swap:
            swap.truncate(_SWAP_BYTES)
    command = [sys.executable, "-I", "-m", "sojourn_testbed.qemu.guest_disk", layout.name, host]
    processes.check(command, f"make the disk of {host}", seconds=processes.GUEST_SECONDS)


def _make(layout: Layout, host: str) -> NoReturn:
    os.umask(0o022)
    (layout.cgroup / SITE / OWNER).enter()  # Join the testbed's cgroup, so that `down` ends this process.
    linux.unshare("mnt")
    linux.mount("", "/", flags=linux.MS_PRIVATE | linux.MS_REC)
    linux.mount("draft", layout.disk(host), "tmpfs", "mode=755")
    upper, work, root = (layout.disk(host) / part for part in ("upper", "work", "root"))
    for folder in (upper, work):
        folder.mkdir()
    # With xino, all files have one device number. setfiles skips the files that have another.
    lower = image.folder(systems.of(layout, host))
    linux.mount(host, root, "overlay", f"lowerdir={lower},upperdir={upper},workdir={work},xino=on")
    machine = Path(f"{root}{_MACHINE}")
    linux.bind("/", machine)
    if not os.fork():
        launch.exit_on_error(lambda: _populate(layout, host, root))
    if os.wait()[1]:
        os._exit(1)
    # The file is sparse, so it reads as zeros without having to be zeroed.
    options = "lazy_itable_init=0,lazy_journal_init=1,assume_storage_prezeroed=1"
    os.execlp("mke2fs", "mke2fs", "-q", "-t", "ext4", "-E", options, "-d", root, file(layout, host), _SIZE)


def _populate(layout: Layout, host: str, root: Path) -> NoReturn:
    installation, hosts, bare, system = Installation.find(), layout.hosts(), layout.is_bare, systems.of(layout, host)
    host_folder, criu = (Path(f"{_MACHINE}{path.resolve()}") for path in (layout.record(host), CRIU_FOLDER))
    units = image.site_packages(system) / "sojourn/units"
    _copy_sojourn(Path(f"{root}{image.site_packages(system)}"))
    os.chroot(root)
    os.chdir("/")
    os.environ.update(processes.ENVIRONMENT)
    disk.populate(host, hosts, host_folder, bare=bare)
    if not bare:
        installation.add_commands()
        shutil.copytree(criu, CRIU_FOLDER, symlinks=True)
    linux.detach(_MACHINE)
    _MACHINE.rmdir()
    subprocess.run(["python3", "-m", "compileall", "-q", image.site_packages(system)], check=True)
    Path("/etc/machine-id").write_text(f"{os.urandom(16).hex()}\n")
    _install_agent(layout, system)
    if system.is_workstation:
        workstation.configure(host, bare=bare)
    else:
        _configure_links(host)
    for role in () if bare else roles_of(host):
        name = f"sojourn-{role}.service"
        shutil.copyfile(units / name, _UNITS / name)
        _enable(name)
        (_UNITS / f"{name}.d").mkdir()
        (_UNITS / f"{name}.d/testbed.conf").write_text(
            f"[Unit]\nRequiresMountsFor={layout.logs}\n[Service]\nStandardError=append:{layout.logs}/{host}-{role}.log\n"
        )
    for name in _MASKED_UNITS.split():
        (_UNITS / name).unlink(missing_ok=True)
        (_UNITS / name).symlink_to("/dev/null")
    # The NFS server is installed, but must be started by hand.
    (_UNITS / "multi-user.target.wants/nfs-server.service").unlink()
    if system.has_selinux:
        workstation.enforce_selinux()
    os._exit(0)


def _copy_sojourn(site_packages: Path) -> None:
    """Copy this installation's packages, and the metadata through which the commands find their subcommands."""
    for folder in package_folders():
        shutil.copytree(folder, site_packages / folder.name, ignore=shutil.ignore_patterns("__pycache__"))
    distribution = importlib.metadata.distribution("sojourn")
    (metadata := site_packages / f"sojourn-{distribution.version}.dist-info").mkdir()
    for name in ("METADATA", "RECORD", "entry_points.txt"):
        (metadata / name).write_text(distribution.read_text(name) or "")


def _install_agent(layout: Layout, system: systems.System) -> None:
    Path("/etc/modules-load.d/testbed.conf").write_text("virtio_net\n9pnet_virtio\n9p\n")
    options = "trans=virtio,version=9p2000.L,msize=262144,x-systemd.after=systemd-modules-load.service"
    for folder in (layout.shared, layout.logs):
        folder.mkdir(parents=True, exist_ok=True)
    mounts = (f"{folder.name} {folder} 9p {options} 0 0\n" for folder in (layout.shared, layout.logs))
    Path("/etc/fstab").write_text("".join(mounts))
    (_UNITS / "testbed-agent.service").write_text(
        f"[Unit]\nWants=network-online.target\nAfter=network-online.target\nRequiresMountsFor={layout.shared}\n"
        f"[Service]\nExecStart={PREFIX}/bin/python -I -m sojourn_testbed.qemu.agent\nOOMPolicy=continue\n"
        + f"SELinuxContext={_LOGIN_CONTEXT}\n"
        * system.has_selinux
    )
    _enable("testbed-agent.service")


def _configure_links(host: str) -> None:
    """Configure the network cards of a guest without udev and NetworkManager, which take most of a boot's time."""
    links = (*network.ip_commands(host), f"address add {agent_link.INNER_ADDRESS}/30 dev eth1", "link set eth1 up")
    Path("/etc/testbed-links").write_text("".join(f"{line}\n" for line in links))
    (_UNITS / "testbed-links.service").write_text(
        "[Unit]\nBefore=network.target network-online.target\n"
        "[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=ip -batch /etc/testbed-links\n"
    )
    _enable("testbed-links.service")


def _enable(name: str) -> None:
    (_UNITS / "multi-user.target.wants" / name).symlink_to(_UNITS / name)


if __name__ == "__main__":
    launch.exit_on_error(lambda: _make(Layout(sys.argv[1]), sys.argv[2]))
