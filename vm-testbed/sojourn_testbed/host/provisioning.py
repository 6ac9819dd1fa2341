"""Creates each host's keys, members file and configuration, which the host's first boot installs."""

from pathlib import Path
from typing import Any

import msgspec

from sojourn.config import paths, schema, tomlfile
from sojourn.membership.members import Identity, Member, MembersFile, Role
from sojourn_testbed.base.layout import KEEPERS, TASKS, Layout, address_of, roles_of


def read_settings(path: Path | None) -> dict[str, Any]:
    """Read and validate the `--config` file now, while an error can still name the user's own file."""
    if path is None:
        return {}
    table = tomlfile.read_table(path)
    schema.parse(table, path)
    return table


def configure(layout: Layout, settings: dict[str, Any]) -> None:
    for host in layout.hosts():
        cgroup, local = layout.cgroup / host, {"name": host}
        if not layout.has_guests:
            local |= {"cgroup": (cgroup / TASKS).path, "keeper_cgroup": (cgroup / KEEPERS).path}
        elif layout.is_bare and not settings:
            continue
        merged = settings | {"local": settings.get("local", {}) | local}
        (layout.record(host) / paths.CONFIG_FILE.name).write_bytes(msgspec.toml.encode(merged))


def create_members(layout: Layout) -> None:
    members = tuple(
        Member(host, Role(role), Identity.load_or_make(layout.record(host) / f"{role}.key").public, address_of(host))
        for host in layout.hosts()
        for role in roles_of(host)
    )
    for host in layout.hosts():
        (layout.record(host) / paths.MEMBERS_FILE.name).write_bytes(msgspec.toml.encode(MembersFile(member=members)))
