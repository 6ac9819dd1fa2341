"""Writes host names, users, keys and configuration to a host's disk at its first boot.

By then, the root of the calling process is the host's root.
"""

import itertools
import os
import shutil
from pathlib import Path

from sojourn.config.paths import CONFIG_FILE, CRIU_FOLDER, MEMBERS_FILE, STATE_FOLDER
from sojourn_testbed.base.layout import SITE_ADDRESS, address_of, roles_of, user_of

_LOGIN_USERS = ("user1", "user2")
_USERS = (*_LOGIN_USERS, user_of("monitor"), user_of("balancer"))
_FIRST_ID = 60600  # in a range that neither Debian nor systemd hands out


def populate(host: str, hosts: list[str], host_folder: Path, *, bare: bool) -> None:
    # Remove the machine's own Sojourn files. On the host's overlay, this only hides them.
    for path in (CONFIG_FILE.parent, *STATE_FOLDER.glob("*")):
        if path.is_file():
            path.unlink()
        elif bare or path != CRIU_FOLDER:
            shutil.rmtree(path, ignore_errors=True)
    for folder, mode in ((Path("/tmp"), 0o1777), (Path("/var/tmp"), 0o1777), (STATE_FOLDER, 0o755)):
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(mode)
    neighbours = "".join(f"{address_of(name)} {name}\n" for name in hosts)
    _replace("/etc/hosts", f"127.0.0.1 localhost\n::1 localhost\n{SITE_ADDRESS} site\n{neighbours}")
    _replace("/etc/hostname", f"{host}\n")
    _replace("/etc/resolv.conf", f"nameserver {SITE_ADDRESS}\n")
    ids = _add_users(_LOGIN_USERS if bare else _USERS)

    for file in (CONFIG_FILE, MEMBERS_FILE):
        if (host_folder / file.name).exists():
            file.parent.mkdir(exist_ok=True)
            shutil.copyfile(host_folder / file.name, file)
    for role in () if bare else roles_of(host):
        owner = ids.get(user_of(role), 0)
        _make_private_folder(STATE_FOLDER / role, owner)
        key = shutil.copy(host_folder / f"{role}.key", STATE_FOLDER / role / "key")
        os.chown(key, owner, owner)


def _add_users(names: tuple[str, ...]) -> dict[str, int]:
    """Add the users, and return their ids. Every host starts from the same files, so all choose the same ids."""
    users, groups = (
        [line for line in Path(file).read_text().splitlines() if line.partition(":")[0] not in _USERS]
        for file in ("/etc/passwd", "/etc/group")
    )
    taken = {field for line in users + groups for field in line.split(":")[2:4]}
    ids = dict(zip(names, (number for number in itertools.count(_FIRST_ID) if str(number) not in taken), strict=False))
    for name, number in ids.items():
        home, shell = (f"/home/{name}", "/bin/sh") if name in _LOGIN_USERS else ("/nonexistent", "/usr/sbin/nologin")
        users.append(f"{name}:*:{number}:{number}::{home}:{shell}")
        groups.append(f"{name}:*:{number}:")
        if name in _LOGIN_USERS:
            _make_private_folder(Path(home), number)
    _replace("/etc/passwd", "\n".join(users) + "\n")
    _replace("/etc/group", "\n".join(groups) + "\n")
    Path("/etc/ssh").mkdir(exist_ok=True)
    _replace("/etc/ssh/sshd_config", "UsePAM yes\n")  # The machine's AllowUsers would keep these users' tasks out.
    return ids


def _make_private_folder(folder: Path, owner: int) -> None:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    os.chown(folder, owner, owner)


def _replace(file: str, text: str) -> None:
    Path(file).unlink(missing_ok=True)  # The file may be a symbolic link into /run.
    Path(file).write_text(text)
