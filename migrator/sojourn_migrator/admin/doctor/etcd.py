"""Checks that a balancer on this host can read its files for etcd, and use each of its servers."""

import asyncio
import os
import pwd
import subprocess
from pathlib import Path

from msgspec.structs import replace

from sojourn.balancer.storage.secret_files import read_secret
from sojourn.config import paths, schema
from sojourn.errors import SojournError
from sojourn.membership.members import Role
from sojourn_migrator.admin import programs, services
from sojourn_migrator.admin.doctor.note import Note

_REQUEST_SECONDS = 5.0
_FILE_KEYS = ("secret_file", "password_file", "ca_file", "cert_file", "key_file")


def check_etcd() -> str:
    settings = schema.load().balancer
    if settings.store != "etcd" or not (paths.STATE_FOLDER / Role.BALANCER).exists():
        return "No balancer on this host uses etcd."
    if os.geteuid() != 0:
        raise Note("Not checked. Run `sojourn doctor` as root.")
    account = pwd.getpwuid((paths.STATE_FOLDER / Role.BALANCER).stat().st_uid)
    check_files(settings.etcd, account, has_unit=(services.UNIT_FOLDER / f"sojourn-{Role.BALANCER}.service").exists())
    return asyncio.run(check_servers(settings.etcd))


def check_files(settings: schema.EtcdSection, account: pwd.struct_passwd, *, has_unit: bool) -> None:
    """Check the files as the balancer's user, because root, who tries the servers, can read any file."""
    problems = []
    for key in _FILE_KEYS:
        if not (path := getattr(settings, key)):
            continue
        subject, places = f"balancer.etcd.{key}, {path},", (Path(path), Path(os.path.realpath(path)))
        if not os.path.isfile(path):
            problems.append(f"{subject} is missing or is not a file.")
        elif has_unit and any(one.is_relative_to(top) for one in places for top in programs.HIDDEN_FROM_DAEMONS):
            problems.append(f"{subject} is in a folder that the balancer's unit hides. Move it to /etc/sojourn.")
        elif not _can_read(account, path):
            advice = "Give the file to that user with `chown`, in a folder that the user can enter."
            problems.append(f"{subject} cannot be read by the balancer's user, {account.pw_name}. {advice}")
    if problems:
        raise SojournError("\n".join(problems))
    read_secret(Path(settings.secret_file))


def _can_read(account: pwd.struct_passwd, path: str) -> bool:
    uid, gid, groups = account.pw_uid, account.pw_gid, os.getgrouplist(account.pw_name, account.pw_gid)
    done = subprocess.run(["/usr/bin/test", "-r", path], user=uid, group=gid, extra_groups=groups, check=False)
    return done.returncode == 0


async def check_servers(settings: schema.EtcdSection) -> str:
    # These imports load an HTTP client, which the other commands do not need.
    from sojourn.balancer.storage import etcd_compaction
    from sojourn.balancer.storage.etcd_client import EtcdClient

    clients = [EtcdClient(replace(settings, endpoints=url), _REQUEST_SECONDS) for url in settings.urls]
    usable, problems = [], []
    for client in clients:
        try:
            await client.check_rights()
            usable.append(client)
        except SojournError as error:
            problems.append(str(error))
    if not usable:
        raise SojournError("\n".join(problems))
    if history := await etcd_compaction.problem(usable[0]):
        problems.append(history)
    if problems:
        raise Note("\n".join(problems))
    return f"Every etcd server ({len(usable)}) lets the balancer use {settings.key_prefix}, and compacts its history."
