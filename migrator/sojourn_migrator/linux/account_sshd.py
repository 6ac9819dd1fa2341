"""Checks whether this host's sshd would let a user run a command, by the rules of `allowed_user` in OpenSSH's auth.c.

sshd itself evaluates its configuration, with its `Include` and `Match` lines. Only the lists are matched here.
"""

import ctypes
import grp
import ipaddress
import os
import pwd
import re
import socket
import subprocess
from collections import defaultdict
from contextlib import suppress

from sojourn.errors import SojournError

PROGRAM = "/usr/sbin/sshd"
LISTS = ("DenyUsers", "AllowUsers", "DenyGroups", "AllowGroups")
# Any other value of one of these settings keeps the user from running commands on the host's own files.
_UNRESTRICTED = {"ForceCommand": "none", "ChrootDirectory": "none", "RefuseConnection": "no"}
_MAX_CHARACTERS = 200
_SECONDS = 4.0
# As root, sshd prints no settings without its user and folder for privilege separation, which may exist only once its
# service has run. So it runs as nobody, with the right to read its configuration.
_READ = "+dac_read_search"
_AS_READER = ("/usr/bin/setpriv", "--reuid=65534", f"--inh-caps={_READ}", f"--ambient-caps={_READ}")

Settings = defaultdict[str, list[str]]  # The values of each keyword, which is in lower case.


def is_installed() -> bool:
    return os.path.exists(PROGRAM)


def read_settings(connection: str = "lport=22") -> Settings:
    """Return the settings for a connection. Without a port, sshd 9.2 fails on any `Match LocalPort`."""
    command = [*_AS_READER, PROGRAM, "-T", "-h", "/dev/stdin", "-C", connection]
    try:
        with open(os.memfd_create("host-key"), "wb", buffering=0) as key:
            key.write(_throwaway_key())
            done = subprocess.run(command, stdin=key, capture_output=True, check=False, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        raise SojournError(f"`sshd -T` gave no answer within {_SECONDS:g} s") from None
    if done.returncode:
        said = " ".join(done.stderr.decode(errors="replace").split())[-_MAX_CHARACTERS:]
        raise SojournError(f'`sshd -T` fails with "{said}"')
    settings: Settings = defaultdict(list)
    for line in os.fsdecode(done.stdout).split("\n"):
        keyword, _, value = line.partition(" ")
        settings[keyword.lower()].append(value)
    return settings


def _throwaway_key() -> bytes:
    """Return a new host key. sshd prints no settings without one, and has none of its own before its first start."""
    # These imports are slow, and only a task from another host needs them.
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    return ec.generate_private_key(ec.SECP256R1()).private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def connection_settings(name: str, address: str) -> tuple[str, Settings]:
    """Return what sshd calls a client at the address, and the settings for that client's login as the user."""
    if "," in name:
        raise SojournError("`sshd -T` cannot be asked about a name with a comma")
    general = read_settings()
    host = _confirmed_name(address) if general["usedns"] == ["yes"] else address
    ports = [listener.split()[0].rpartition(":")[2] for listener in general["listenaddress"]]
    local = f"laddr={_local_address(address)},lport={'22' if '22' in ports else ports[0]}"
    return host, read_settings(f"user={name},host={host},addr={address},{local}")


def denial_reason(account: pwd.struct_passwd, host: str, address: str, settings: Settings) -> str | None:
    """Return why sshd would keep the user out, as the end of a sentence, or None if it would not."""
    if settings["usepam"] == ["no"] and _password_hash(account).startswith("!"):
        return "their account is locked"
    if keyword := excluding_list(settings, account.pw_name, _group_names(account, settings), host, address):
        return f"the {keyword} of its sshd keeps them out"
    for keyword, unrestricted in _UNRESTRICTED.items():
        if settings[keyword.lower()] not in ([], [unrestricted]):
            return f"its sshd has {keyword} set for them"
    return "its sshd has MaxSessions 0 for them" if settings["maxsessions"] == ["0"] else None


def excluding_list(settings: Settings, name: str, groups: list[str], host: str, address: str) -> str | None:
    """Return the keyword of the first list that keeps the user out."""
    for keyword in LISTS:
        patterns = settings[keyword.lower()]
        if keyword.endswith("Users"):
            is_listed = any(_matches_user(pattern, name, host, address) for pattern in patterns)
        else:
            is_listed = any(_matches(pattern, group) for pattern in patterns for group in groups)
        if patterns and is_listed == keyword.startswith("Deny"):
            return keyword
    return None


def _matches(pattern: str, text: str) -> bool:
    """Match with `*` and `?`. Unlike in `fnmatch`, brackets have no meaning, and `?` stands for one byte."""
    expression = re.escape(os.fsencode(pattern)).replace(rb"\*", b".*").replace(rb"\?", b".")
    return re.fullmatch(expression, os.fsencode(text)) is not None


def _matches_user(pattern: str, name: str, host: str, address: str) -> bool:
    """Match `USER` or `USER@HOSTS`. One of the hosts must match, and none that is negated with `!`."""
    user, at, hosts = pattern.rpartition("@")
    if not at:
        return _matches(pattern, name)
    matching = [one for one in hosts.lower().split(",") if _matches_client(one.removeprefix("!"), host, address)]
    return _matches(user, name) and bool(matching) and not any(one.startswith("!") for one in matching)


def _matches_client(pattern: str, host: str, address: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(address) in ipaddress.ip_network(pattern)
    return _matches(pattern, address) or _matches(pattern, host)


def _group_names(account: pwd.struct_passwd, settings: Settings) -> list[str]:
    """Return the names of the user's groups if a list needs them. Each can cost a request to a directory server."""
    names = []
    if settings["denygroups"] or settings["allowgroups"]:
        for gid in os.getgrouplist(account.pw_name, account.pw_gid):
            with suppress(KeyError):
                names.append(grp.getgrgid(gid).gr_name)
    return names


def _password_hash(account: pwd.struct_passwd) -> str:
    getspnam = ctypes.CDLL(None).getspnam
    getspnam.restype = ctypes.POINTER(ctypes.c_char_p)  # A `struct spwd` begins with the name and the hash.
    entry = getspnam(os.fsencode(account.pw_name))
    return os.fsdecode(entry[1] or b"") if entry else account.pw_passwd


def _confirmed_name(address: str) -> str:
    """Return the name of an address if that name resolves to the address again, and otherwise the address."""
    with suppress(OSError, UnicodeError):
        name = socket.getnameinfo((address, 0), socket.NI_NAMEREQD)[0].lower()
        if any(found[4][0] == address for found in socket.getaddrinfo(name, None)):
            return name
    return address


def _local_address(address: str) -> str:
    """Return this host's address on the route to another one. Connecting a UDP socket sends nothing."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        with suppress(OSError):  # Without a route, the socket keeps the unspecified address.
            probe.connect((address, 22))
        return str(probe.getsockname()[0])
