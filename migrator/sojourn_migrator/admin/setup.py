"""`sojourn setup`: installs a working CRIU on this host, or removes Sojourn's network links and firewall rules."""

import os
import re
from pathlib import Path

import click

from sojourn.client.connection import Client
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import commands
from sojourn_migrator.admin import criu_bundle, criu_select
from sojourn_migrator.network import overlay

mirror_option = click.option("--mirror", metavar="URL", help="The Debian mirror to fetch CRIU from.")
bundle_option = click.option(
    "--bundle",
    "bundle_file",
    type=click.Path(readable=False, path_type=Path),
    metavar="FILE",
    help="Take CRIU from another host's bundle.zip.",
)


@click.command()
@mirror_option
@bundle_option
@click.option("--remove", is_flag=True, help="Instead, remove Sojourn's network links and firewall rules.")
def setup(mirror: str | None, bundle_file: Path | None, remove: bool) -> None:
    """Get a CRIU that works on this kernel. Needs root. `init` and `join` do this too.

    A CRIU must be of a version that is known to work, and must pass a real move. If the system's CRIU does, it is
    copied into Sojourn's own folder, and otherwise Debian's is unpacked there. No installed package changes. You can
    run this command again at any time.

    \b
        scp lab-01:/var/lib/sojourn/criu/bundle.zip .
        sojourn setup --bundle bundle.zip
    """
    require_root("Setting up")
    if remove:
        _remove_network()
    else:
        install_criu(mirror, bundle_file)


def require_root(action: str) -> None:
    if os.geteuid() != 0:
        raise SojournError(f"{action} needs root. Run it with sudo.")


def install_criu(mirror: str | None, bundle_file: Path | None) -> None:
    """Select a working CRIU: the one in `bundle_file` if that is given, and otherwise the first that can be found."""
    if mirror is not None and not re.fullmatch(r"[a-z+]+:[!-~]+", mirror):
        raise SojournError(f"{mirror!r} is not the URL of a mirror.", ErrorKind.USAGE)
    if mirror is not None and bundle_file is not None:
        raise SojournError("Give --mirror or --bundle, not both.", ErrorKind.USAGE)
    if bundle_file is None:
        criu_select.select_first_working(mirror)
    else:
        criu_select.select_bundle(criu_bundle.read(bundle_file), str(bundle_file))


def _remove_network() -> None:
    try:
        Client().call(commands.Ping())
    except SojournError:
        overlay.remove_all()
        click.echo("Sojourn's links and firewall rules are gone.")
    else:
        raise SojournError("The migrator is running. Stop it first.", ErrorKind.REFUSED)
