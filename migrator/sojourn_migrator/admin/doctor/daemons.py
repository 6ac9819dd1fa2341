"""Checks the configuration, and that the daemons run and serve."""

from pathlib import Path

from sojourn.client.connection import Client
from sojourn.config import paths, schema
from sojourn.errors import SojournError
from sojourn.membership.members import Role
from sojourn.messages import commands
from sojourn.model.hosts import HostState
from sojourn.system import procfs
from sojourn_migrator.admin.doctor.admission import check_admission
from sojourn_migrator.admin.doctor.etcd import check_etcd
from sojourn_migrator.admin.doctor.note import Note


def _configuration() -> str:
    settings = schema.load()
    origin = f"{paths.CONFIG_FILE} is valid" if paths.CONFIG_FILE.exists() else "The defaults apply"
    return f"{origin}; this host is {settings.local.name}."


def _daemons() -> str:
    try:
        listing = Client().call(commands.ListHosts())
    except SojournError as error:
        raise Note(str(error)) from None
    if listing.caveat:
        raise Note(f"{listing.caveat} Start sojourn-balancer, and check TCP ports 7422 to 7424.")
    if silent := [host.host for host in listing.hosts if host.state is HostState.UNKNOWN]:
        raise Note(f"The balancer does not hear from {', '.join(silent[:10])}. Start the monitor and migrator there.")
    return f"The balancer hears from every host ({len(listing.hosts)})."


def _feeds() -> str:
    try:
        leader, settings = Client().call(commands.GetStatus()).balancer, schema.load()
    except SojournError as error:
        raise Note(f"Not checked. {error}") from None
    if leader != settings.local.name:
        return "The balancer's host serves the feeds. Run doctor there to check them."
    endpoints = [endpoint for endpoint in (settings.feeds.http_address, settings.feeds.zeromq_address) if endpoint]
    balancer_uid = Path(paths.STATE_FOLDER, Role.BALANCER).stat().st_uid
    for address, port in endpoints:
        if balancer_uid not in _listening_uids(port):
            raise Note(f"The balancer does not listen on {address}:{port}. Free that port, or set another in [feeds].")
    addresses = " and ".join(f"{address}:{port}" for address, port in endpoints)
    return f"The balancer listens on {addresses}." if endpoints else "The feeds are off."


def _listening_uids(port: int) -> set[int]:
    """Return the uids of the sockets that listen on a TCP port.

    Connecting to the port would not tell the balancer from another program that has taken it.
    """
    rows = (line.split() for kind in ("tcp", "tcp6") for line in procfs.read(f"/proc/net/{kind}").splitlines())
    return {int(row[7]) for row in rows if row[1].endswith(f":{port:04X}") and row[3] == "0A"}


CHECKS = {
    "configuration": _configuration,
    "admission": check_admission,
    "etcd": check_etcd,
    "daemons": _daemons,
    "feeds": _feeds,
}
