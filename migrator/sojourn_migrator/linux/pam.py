"""Whether this host's own accounts, groups and PAM let a user in.

It runs in a deputy that is still root, since any of these calls may hang on a directory server, and PAM loads a site's
modules into whoever calls it.
"""

import ctypes
import grp
import os
import pwd
from typing import Any

from sojourn.model.record import User
from sojourn.system.libc import libc

EVERYBODY = "*"
SERVICE = "sojourn"
_SERVICES = (SERVICE, "sshd")  # a host with no rules for Sojourn admits those whom it would let log in from afar
_SERVICE_FOLDERS = ("/etc/pam.d", "/usr/lib/pam.d", "/usr/etc/pam.d")
_SUCCESS, _NO_ANSWER, _TTY, _ERROR_TEXT, _INFO_TEXT = 0, 19, 3, 3, 4
_OUTAGES = (4, 5, 9, 24)  # system error, no memory, information unavailable, try again
_MOST_CHARACTERS = 200
_REPLY_BYTES = 2 * ctypes.sizeof(ctypes.c_void_p)


class Undecided(Exception):
    """The check itself has failed, which says nothing of the user."""


class _Message(ctypes.Structure):
    _fields_ = (("style", ctypes.c_int), ("text", ctypes.c_char_p))


_Converse = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_int,
    ctypes.POINTER(ctypes.POINTER(_Message)),
    ctypes.POINTER(ctypes.c_void_p),
    ctypes.c_void_p,
)


class _Conversation(ctypes.Structure):
    _fields_ = (("converse", _Converse), ("data", ctypes.c_void_p))


def objection(user: User, allowed_groups: tuple[str, ...] | None) -> str | None:
    """As the end of a sentence. The account is found by its id: a name is only what another host calls it."""
    try:
        account = pwd.getpwuid(user.uid)
    except KeyError:
        return f"it knows no account with the uid {user.uid}"
    if allowed_groups is not None and (cause := _by_groups(user, account, allowed_groups)):
        return cause
    return _by_pam(account.pw_name)


def _by_groups(user: User, account: pwd.struct_passwd, allowed: tuple[str, ...]) -> str | None:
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
    cause = f"they are in none of its allowed_groups, {', '.join(allowed)[:_MOST_CHARACTERS]}"
    return f"{cause} (it knows no group {unknown[0]})" if unknown else cause


def _by_pam(name: str) -> str | None:
    try:
        pam = ctypes.CDLL("libpam.so.0")
    except OSError:  # a system without PAM has no such check
        return None
    pam.pam_strerror.restype = ctypes.c_char_p
    service, said = _service(), list[str]()

    def converse(count: int, messages: Any, replies: Any, _: object) -> int:
        told = [messages[index].contents for index in range(count)]
        if any(message.style not in (_ERROR_TEXT, _INFO_TEXT) for message in told):
            return _NO_ANSWER  # nobody is there to type a password
        said.extend((message.text or b"").decode(errors="replace") for message in told)
        if replies:
            replies[0] = libc.calloc(count, _REPLY_BYTES)  # empty ones, which the module frees
        return _SUCCESS

    handle, conversation = ctypes.c_void_p(), _Conversation(_Converse(converse), None)
    if status := pam.pam_start(service.encode(), os.fsencode(name), ctypes.byref(conversation), ctypes.byref(handle)):
        raise Undecided(f"PAM cannot start the service {service}: {pam.pam_strerror(None, status).decode()}")
    pam.pam_set_item(handle, _TTY, SERVICE.encode())  # pam_access and pam_time go by it, as by `cron` or `ssh`
    status = pam.pam_acct_mgmt(handle, 0)
    words = " ".join(" ".join(said).split())[:_MOST_CHARACTERS].rstrip(".") or pam.pam_strerror(handle, status).decode()
    pam.pam_end(handle, status)
    if status in _OUTAGES:
        raise Undecided(f'its PAM account check, for the service {service}, failed with "{words}"')
    return f'its PAM account check, for the service {service}, says "{words}"' if status else None


def _service() -> str:
    """With neither, PAM itself falls back on `other`."""
    known = (name for name in _SERVICES for folder in _SERVICE_FOLDERS if os.path.exists(f"{folder}/{name}"))
    return next(known, SERVICE)
