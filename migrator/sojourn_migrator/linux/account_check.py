"""Checks whether this host's accounts, groups, PAM rules, SELinux policy and sshd let a user run tasks.

The check runs in a user helper that is still root, because any of these calls may hang on a directory server, and PAM
loads a site's modules into the calling process.
"""

import ctypes
import grp
import os
import pwd
import socket
from typing import Any

from sojourn.errors import SojournError
from sojourn.model.record import User
from sojourn.system.libc import libc
from sojourn_migrator.linux import account_shell, account_sshd, selinux

EVERYBODY = "*"
SERVICE = "sojourn"
UNKNOWN_ADDRESS = "0.0.0.0"  # This is remote, and in none of the networks that a rule is likely to name.
_SERVICE_FOLDERS = ("/etc/pam.d", "/usr/lib/pam.d", "/usr/etc/pam.d")
_SUCCESS, _CONVERSATION_ERROR, _TTY, _RHOST, _ERROR_TEXT, _INFO_TEXT = 0, 19, 3, 4, 3, 4
_CHECK_FAILURES = (4, 5, 9, 24)  # System error, no memory, information unavailable, and try again.
_MAX_CHARACTERS = 200
_REPLY_BYTES = 2 * ctypes.sizeof(ctypes.c_void_p)


class _Message(ctypes.Structure):
    _fields_ = (("style", ctypes.c_int), ("text", ctypes.c_char_p))


_Messages, _Responses = ctypes.POINTER(ctypes.POINTER(_Message)), ctypes.POINTER(ctypes.c_void_p)
_Converse = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, _Messages, _Responses, ctypes.c_void_p)


class _Conversation(ctypes.Structure):
    _fields_ = (("converse", _Converse), ("data", ctypes.c_void_p))


def denial_reason(user: User, allowed_groups: tuple[str, ...] | None, client: str | None) -> str | None:
    """Return why this host denies the user, as the end of a sentence, or None if it allows them.

    `client` is the name or address of the host where the command was typed, or None if that is this host. The account
    is looked up by uid, because the user's name is only what another host calls that uid. A `SojournError` means that
    the check itself has failed.
    """
    try:
        account = pwd.getpwuid(user.uid)
    except KeyError:
        return f"it knows no account with the uid {user.uid}"
    if allowed_groups is not None and (cause := _check_groups(user, account, allowed_groups)):
        return cause
    if cause := selinux.denial_reason(account.pw_name):
        return cause
    # pam_access ignores the terminal once there is a remote host, so a rule for `sojourn` needs a check without one.
    if cause := _check_pam(account.pw_name, SERVICE, None):
        return cause
    return None if client is None else _check_remote(account, _address_of(client))


def pam_service() -> str:
    """Return Sojourn's own service, unless only sshd has rules. If neither has, PAM falls back on those of `other`."""
    return "sshd" if _has_pam_rules("sshd") and not _has_pam_rules(SERVICE) else SERVICE


def follows_sshd() -> bool:
    """Return whether sshd's settings count. PAM rules for Sojourn itself take the place of all of sshd's."""
    return account_sshd.is_installed() and not _has_pam_rules(SERVICE)


def _has_pam_rules(service: str) -> bool:
    return any(os.path.exists(f"{folder}/{service}") for folder in _SERVICE_FOLDERS)


def _check_remote(account: pwd.struct_passwd, address: str) -> str | None:
    """Check the user as sshd checks a login from the address."""
    if cause := account_shell.denial_reason(account.pw_shell):
        return cause
    host = address
    if follows_sshd():
        host, settings = account_sshd.connection_settings(account.pw_name, address)
        if cause := account_sshd.denial_reason(account, host, address, settings):
            return cause
    return _check_pam(account.pw_name, "ssh", host)


def _address_of(client: str) -> str:
    """Return the address, preferring IPv4. A host that is off may have lost its name, and its tasks must still move."""
    try:
        return str(min(socket.getaddrinfo(client, None), key=lambda found: found[0] != socket.AF_INET)[4][0])
    except (OSError, UnicodeError):
        return UNKNOWN_ADDRESS


def _check_groups(user: User, account: pwd.struct_passwd, allowed: tuple[str, ...]) -> str | None:
    if EVERYBODY in allowed:
        return None
    gids, unknown = set(), []
    for name in allowed:
        try:
            gids.add(int(name) if name.isdecimal() else grp.getgrnam(name).gr_gid)
        except KeyError:
            unknown.append(name)
    if gids & {user.gid, *user.groups} or gids.intersection(os.getgrouplist(account.pw_name, account.pw_gid)):
        return None
    if not allowed:
        return "its allowed_groups are empty"
    cause = f"they are in none of its allowed_groups, {', '.join(allowed)[:_MAX_CHARACTERS]}"
    return f"{cause} (it knows no group {unknown[0]})" if unknown else cause


def _check_pam(name: str, terminal: str, remote_host: str | None) -> str | None:
    try:
        pam = ctypes.CDLL("libpam.so.0")
    except OSError:  # A system without PAM has no such check.
        return None
    pam.pam_strerror.restype = ctypes.c_char_p
    service, texts = pam_service(), list[str]()

    def converse(count: int, messages: Any, replies: Any, _: object) -> int:
        received = [messages[index].contents for index in range(count)]
        if any(message.style not in (_ERROR_TEXT, _INFO_TEXT) for message in received):
            return _CONVERSATION_ERROR  # Nobody is there to type a password.
        texts.extend((message.text or b"").decode(errors="replace") for message in received)
        if replies:
            replies[0] = libc.calloc(count, _REPLY_BYTES)  # The replies are empty, and the PAM module frees them.
        return _SUCCESS

    handle, conversation = ctypes.c_void_p(), _Conversation(_Converse(converse), None)
    if status := pam.pam_start(service.encode(), os.fsencode(name), ctypes.byref(conversation), ctypes.byref(handle)):
        raise SojournError(f"PAM cannot start the service {service}: {pam.pam_strerror(None, status).decode()}")
    status = (
        pam.pam_set_item(handle, _TTY, terminal.encode())
        or pam.pam_set_item(handle, _RHOST, remote_host and remote_host.encode())
        or pam.pam_acct_mgmt(handle, 0)
    )
    text = " ".join(" ".join(texts).split())[:_MAX_CHARACTERS].rstrip(".") or pam.pam_strerror(handle, status).decode()
    pam.pam_end(handle, status)
    check = f"its PAM account check, for the service {service}{f' and a login from {remote_host}' * bool(remote_host)},"
    if status in _CHECK_FAILURES:
        raise SojournError(f'{check} failed with "{text}"')
    return f'{check} says "{text}"' if status else None
