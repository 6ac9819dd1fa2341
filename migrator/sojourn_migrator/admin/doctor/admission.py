"""Says which of this host's rules decide whose tasks it admits."""

import os

from sojourn.errors import SojournError
from sojourn_migrator.admin.doctor.note import Note
from sojourn_migrator.linux import account_check, account_sshd


def check_admission() -> str:
    if not account_sshd.is_installed():
        return "Tasks from other hosts need a login shell, and must pass PAM as remote logins. There is no sshd."
    if os.geteuid() != 0:
        raise Note("Not checked. Run `sojourn doctor` as root.")
    own_rules = f"/etc/pam.d/{account_check.SERVICE}"
    if not account_check.follows_sshd():
        raise Note(
            f"The PAM service {account_check.SERVICE} has its own rules, so sshd's {', '.join(account_sshd.LISTS)} do "
            f"not apply to tasks. Repeat them in allowed_groups or in {own_rules}, or remove that file."
        )
    try:
        settings = account_sshd.read_settings()
    except SojournError as error:
        advice = f"Mend sshd's configuration, or write {own_rules}."
        raise SojournError(f"{error}, so only root's tasks can come from other hosts. {advice}") from None
    lists = " and ".join(keyword for keyword in account_sshd.LISTS if settings[keyword.lower()])
    which = f"Its {lists}" if lists else "It has no general AllowGroups or the like. Its PAM rules"
    return f"Tasks from other hosts are admitted as sshd admits logins. {which} and any Match blocks apply."
