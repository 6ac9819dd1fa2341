"""Creates and removes each daemon's system user, state folder and key."""

import grp
import pwd
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from sojourn.config.paths import CONFIG_FILE, MEMBERS_FILE, STATE_FOLDER
from sojourn.errors import ErrorKind, SojournError
from sojourn.membership.members import Identity, Members, Role
from sojourn.model.record import User
from sojourn_migrator.admin import programs
from sojourn_migrator.admin.installed_files import HostInventory
from sojourn_migrator.linux import syscalls


def user_of(role: Role) -> str:
    return "root" if role is Role.MIGRATOR else f"sojourn-{role}"


def public_key(role: Role) -> str | None:
    """Return a daemon's public key, or None if the daemon has no key yet."""
    if not (STATE_FOLDER / role / "key").exists():
        return None
    with _as_owner(role):
        return Identity.load_or_make(STATE_FOLDER / role / "key").public


def require_matching_name(host: str) -> None:
    """Refuse to go on if this host's key is listed under another name, as on a renamed or cloned host."""
    if (member := Members(MEMBERS_FILE).by_key(public_key(Role.MIGRATOR) or "")) and member.host != host:
        problem = f"This host has the keys of {member.host}, and is named {host}."
        advice = f"Set local.name in {CONFIG_FILE}, or if it is a copy, run `sojourn leave --force`."
        raise SojournError(f"{problem} {advice}", ErrorKind.REFUSED)


def ensure_key(role: Role, inventory: HostInventory) -> str:
    """Create whichever of a daemon's user, folder and key is missing, and return the public key."""
    if not _exists(name := user_of(role)):
        inventory.record(users=inventory.added.users | {name})
        # userdel may have left the group behind.
        group = f"--gid={name}" if _exists(name, grp.getgrnam) else "--user-group"
        options = ("--system", group, "--no-create-home", "--home-dir=/nonexistent", "--shell=/bin/false")
        programs.run("useradd", *options, name)
    user, folder = pwd.getpwnam(name), STATE_FOLDER / role
    folder.mkdir(0o700, exist_ok=True)
    if folder.stat().st_uid != user.pw_uid:  # This happens if the daemon was once started by hand.
        programs.run("chown", "-hR", f"{user.pw_uid}:{user.pw_gid}", str(folder))
    with _as_owner(role):
        return Identity.load_or_make(folder / "key").public


def delete_key(role: Role) -> None:
    (STATE_FOLDER / role / "key").unlink(missing_ok=True)


def remove_users(inventory: HostInventory) -> None:
    for name in filter(_exists, inventory.added.users):
        programs.run("userdel", name)


def _exists(name: str, look_up: Callable[[str], object] = pwd.getpwnam) -> bool:
    with suppress(KeyError):
        return bool(look_up(name))
    return False


@contextmanager
def _as_owner(role: Role) -> Iterator[None]:
    """Act as the owner of a daemon's folder, so that root never follows a symlink that the daemon has made."""
    status = (STATE_FOLDER / role).stat()
    with syscalls.acting_as(User(uid=status.st_uid, gid=status.st_gid, groups=(), name=user_of(role))):
        yield
