"""Checks that a balancer on this host can use each of its etcd servers."""

import asyncio
import os

from msgspec.structs import replace

from sojourn.config import paths, schema
from sojourn.errors import SojournError
from sojourn.membership.members import Role
from sojourn_migrator.admin.doctor.note import Note

_REQUEST_SECONDS = 5.0


def check_etcd() -> str:
    settings = schema.load().balancer
    if settings.store != "etcd" or not (paths.STATE_FOLDER / Role.BALANCER).exists():
        return "No balancer on this host uses etcd."
    if os.geteuid() != 0:
        raise Note("Not checked. Run `sojourn doctor` as root.")
    return asyncio.run(check_servers(settings.etcd))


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
