"""Checks whether this host's accounts, groups and PAM rules let a user run tasks.

The check runs in a user helper that is still root, because any of these calls may hang on a directory server, and PAM
loads a site's modules into the calling process.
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
_SERVICES = (SERVICE, "sshd")  # A host with no PAM rules for Sojourn admits the users who may log in over SSH.
_SERVICE_FOLDERS = ("/etc/pam.d", "/usr/lib/pam.d", "/usr/etc/pam.d")
_SUCCESS, _CONVERSATION_ERROR, _TTY, _ERROR_TEXT, _INFO_TEXT = 0, 19, 3, 3, 4
_CHECK_FAILURES = (4, 5, 9, 24)  # System error, no memory, information unavailable, and try again.
_MAX_CHARACTERS = 200
_REPLY_BYTES = 2 * ctypes.sizeof(ctypes.c_void_p)


class AccountCheckError(Exception):
    """The check itself has failed, so it is unknown whether the user is allowed."""


class _Message(ctypes.Structure):
    _fields_ = (("style", ctypes.c_int), ("text", ctypes.c_char_p))


_Messages, _Responses = ctypes.POINTER(ctypes.POINTER(_Message)), ctypes.POINTER(ctypes.c_void_p)
_Converse = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, _Messages, _Responses, ctypes.c_void_p)


class _Conversation(ctypes.Structure):
    _fields_ = (("converse", _Converse), ("data", ctypes.c_void_p))


def denial_reason(user: User, allowed_groups: tuple[str, ...] | None) -> str | None:
    """Return why this host denies the user, as the end of a sentence, or None if it allows them.

    The account is looked up by uid, because the user's name is only what another host calls that uid.
    """
    try:
        account = pwd.getpwuid(user.uid)
    except KeyError:
        return f"it knows no account with the uid {user.uid}"
    if allowed_groups is not None and (cause := _check_groups(user, account, allowed_groups)):
        return cause
    return _check_pam(account.pw_name)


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


def _check_pam(name: str) -> str | None:
    try:
        pam = ctypes.CDLL("libpam.so.0")
    except OSError:  # A system without PAM has no such check.
        return None
    pam.pam_strerror.restype = ctypes.c_char_p
    service, texts = _service(), list[str]()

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
        raise AccountCheckError(f"PAM cannot start the service {service}: {pam.pam_strerror(None, status).decode()}")
    # The rules of pam_access and pam_time can match this terminal name, as they match `cron` or `ssh`.
    pam.pam_set_item(handle, _TTY, SERVICE.encode())
    status = pam.pam_acct_mgmt(handle, 0)
    text = " ".join(" ".join(texts).split())[:_MAX_CHARACTERS].rstrip(".") or pam.pam_strerror(handle, status).decode()
    pam.pam_end(handle, status)
    if status in _CHECK_FAILURES:
        raise AccountCheckError(f'its PAM account check, for the service {service}, failed with "{text}"')
    return f'its PAM account check, for the service {service}, says "{text}"' if status else None


def _service() -> str:
    """Return the first service that has PAM rules. If neither has, PAM itself falls back on the service `other`."""
    known = (name for name in _SERVICES for folder in _SERVICE_FOLDERS if os.path.exists(f"{folder}/{name}"))
    return next(known, SERVICE)
