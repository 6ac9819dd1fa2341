"""Reads SELinux's state and labels, and decides whom a host with SELinux can serve.

The migrator runs with the label of an unconfined login, and every task inherits that label. So do the processes that
open files for a task: CRIU, the user helper and the server of home files. They would take a confined user out of their
confinement, so such a user is refused.
"""

import ctypes
import os

from sojourn.errors import SojournError
from sojourn.system.libc import libc
from sojourn.system.procfs import read

UNCONFINED_USER, UNCONFINED_TYPE = "unconfined_u", "unconfined_t"
LOGIN_LABEL = f"{UNCONFINED_USER}:unconfined_r:{UNCONFINED_TYPE}:s0-s0:c0.c1023"
TEMPORARY_FILE_LABEL = "system_u:object_r:tmp_t:s0"
_SERVICE_TYPE = "initrc_t"  # Debian's type for a service without a policy. Red Hat's is unconfined_service_t.
_ADMINISTRATOR_TYPE = "sysadm_t"


def label_of(pid: int | str) -> str:
    """Return a process's SELinux label or AppArmor profile. It is empty on a host that has neither."""
    return read(f"/proc/{pid}/attr/current").strip("\0\n")


def type_in(label: str) -> str | None:
    """Return the type in a label of the form user:role:type:level, or None for any other text."""
    parts = label.split(":")
    return parts[2] if len(parts) > 3 else None


def is_enabled() -> bool:
    """Return whether a policy is loaded. This also works in a pod, which has no /sys/fs/selinux."""
    return "selinuxfs" in read("/proc/filesystems") and type_in(label_of("self")) is not None


def is_enforcing() -> bool:
    return read("/sys/fs/selinux/enforce") == "1"


def is_confined(kind: str, uid: int) -> bool:
    """Return whether this type keeps a process from things that a task could do."""
    return not (kind.startswith("unconfined_") or kind == _SERVICE_TYPE or (uid == 0 and kind == _ADMINISTRATOR_TYPE))


def denial_reason(name: str) -> str | None:
    """Return why a task of this user would get another label than their login, as the end of a sentence, or None."""
    if not is_enforcing():
        return None
    if (user := _selinux_user(name)) != UNCONFINED_USER:
        return f"SELinux confines their logins there as {user}, and their task would run unconfined"
    if (own := type_in(label_of("self"))) != UNCONFINED_TYPE:
        return f"their task would get its migrator's SELinux type, {own}. Root must run `sojourn join` there"
    return None


def _selinux_user(name: str) -> str:
    """Return the SELinux user that a login gets, by the same call as pam_selinux and sshd."""
    user, level = ctypes.c_char_p(), ctypes.c_char_p()
    if ctypes.CDLL("libselinux.so.1").getseuserbyname(os.fsencode(name), ctypes.byref(user), ctypes.byref(level)):
        raise SojournError("its SELinux login map cannot be read")
    found = os.fsdecode(user.value or b"")
    for text in (user, level):
        libc.free(text)
    return found
