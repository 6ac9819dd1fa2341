"""Configures what a workstation guest has beyond a server. By then, the process's root is the guest's root."""

import os
import re
from pathlib import Path

from sojourn_testbed.base import agent_link, processes
from sojourn_testbed.base.layout import SITE_ADDRESS, address_of

SWAP_DEVICE = "/dev/vdb"
DIRECTORY_USER, _DIRECTORY_ID = "user3", 60650
# `sojourn doctor` asks for these. A bare guest has firewalld's stock rules instead, as a new workstation does.
_FIREWALL_CHANGES = ("--add-port=7422-7424/tcp --add-port=4789/udp", "--zone=trusted --add-interface=sjb+")
_POLICY_CHANGES = """\
; Debian's policy has no label for 9p, and so does not let the shared folder be mounted.
(genfscon 9p "/" (system_u object_r nfs_t ((s0) (s0))))
; It also keeps Debian's own firewalld and sssd from starting.
(typepermissive firewalld_t)
(typepermissive sssd_t)
"""


def configure(host: str, *, bare: bool) -> None:
    _write_connection("eth0", f"{address_of(host)}/24,{SITE_ADDRESS}", "public")
    _write_connection("eth1", f"{agent_link.INNER_ADDRESS}/30", "trusted")
    _write("/etc/NetworkManager/conf.d/testbed.conf", "[main]\ndns=none\n")
    if not bare:
        for options in _FIREWALL_CHANGES:
            _run("firewall-offline-cmd", *options.split())
    with open("/etc/fstab", "a") as table:
        table.write(f"{SWAP_DEVICE} none swap x-systemd.makefs 0 0\n")
    _add_directory_user()
    # Debian's systemd-oomd watches only memory pressure. Ubuntu's and Fedora's have also killed when swap fills.
    _write("/etc/systemd/system/-.slice.d/testbed.conf", "[Slice]\nManagedOOMSwap=kill\n")


def enforce_selinux() -> None:
    """Label every file. user1 has the policy's default login, which is unconfined, and user2 is confined."""
    config = Path("/etc/selinux/config")
    config.write_text(re.sub(r"(?m)^SELINUX=.*", "SELINUX=enforcing", config.read_text()))
    _write("/var/lib/selinux/default/active/seusers.local", "user2:user_u:s0\n")
    _write("/root/testbed.cil", _POLICY_CHANGES)
    _run("semodule", "--noreload", "--install", "/root/testbed.cil")
    Path("/.autorelabel").unlink(missing_ok=True)
    _run("setfiles", "-F", "-m", "/etc/selinux/default/contexts/files/file_contexts", "/")


def _write_connection(link: str, address: str, zone: str) -> None:
    text = f"[connection]\nid={link}\ntype=ethernet\ninterface-name={link}\nzone={zone}\n"
    text += f"[ipv4]\nmethod=manual\naddress1={address}\ndad-timeout=0\n[ipv6]\nmethod=link-local\n"
    _write(f"/etc/NetworkManager/system-connections/{link}.nmconnection", text, 0o600)


def _add_directory_user() -> None:
    """Add a user whom only sssd knows. Its provider reads the user from files that nsswitch.conf does not name."""
    name, number = DIRECTORY_USER, _DIRECTORY_ID
    _write("/var/lib/extrausers/passwd", f"{name}:*:{number}:{number}::/users/{name}:/bin/sh\n")
    _write("/var/lib/extrausers/group", f"{name}:*:{number}:\n")
    domain = "id_provider = proxy\nproxy_lib_name = extrausers\nauth_provider = none\n"
    _write("/etc/sssd/sssd.conf", f"[sssd]\ndomains = lab\n[domain/lab]\n{domain}", 0o600)


def _write(file: str, text: str, mode: int = 0o644) -> None:
    os.makedirs(os.path.dirname(file), exist_ok=True)
    Path(file).write_text(text)
    os.chmod(file, mode)


def _run(*command: str) -> None:
    processes.check(command, f"run {command[0]} for the guest", seconds=processes.GUEST_SECONDS)
