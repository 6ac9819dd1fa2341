"""Tells NetworkManager and systemd-networkd to leave Sojourn's links alone.

A profile that matches every link would otherwise take a pod's link off its bridge, or bring it up while the pod is
frozen. The files are in /run, so that they last exactly as long as the links can.
"""

import logging
import os
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sojourn.errors import explain
from sojourn.system.atomic_file import write
from sojourn.system.procfs import read
from sojourn_migrator.network.interface_names import PATTERNS

log = logging.getLogger(__name__)
_HEADER = "# sojourn-migrator writes this file, and `sojourn leave` removes it.\n"
_RELOAD_SECONDS = 30.0


class _Manager(NamedTuple):
    """A daemon that configures links, and the file that makes it ignore Sojourn's."""

    state: Path  # This exists once the daemon has run.
    file: Path
    text: str
    reload: tuple[str, ...]


_MANAGERS = (
    # A section of its own is safe from the site's files, which could replace a list in `unmanaged-devices`.
    _Manager(
        Path("/run/NetworkManager"),
        Path("/run/NetworkManager/conf.d/sojourn.conf"),
        f"[device-sojourn]\nmatch-device={','.join(f'interface-name:{one}' for one in PATTERNS)}\nmanaged=0\n",
        ("nmcli", "general", "reload", "conf"),
    ),
    # systemd-networkd applies the first file that matches a link, in the order of their names.
    _Manager(
        Path("/run/systemd/netif/state"),
        Path("/run/systemd/network/00-sojourn.network"),
        f"[Match]\nName={' '.join(PATTERNS)}\n\n[Link]\nUnmanaged=yes\n",
        ("networkctl", "reload"),
    ),
)


def exclude_links() -> None:
    """Give each manager that this host uses its file, unless it has the file already."""
    for manager in _MANAGERS:
        if manager.state.exists() and read(str(manager.file)) != _HEADER + manager.text:
            manager.file.parent.mkdir(exist_ok=True)
            write(manager.file, (_HEADER + manager.text).encode())
            _reload(manager)


def remove_files() -> None:
    for manager in _MANAGERS:
        if manager.file.exists():
            manager.file.unlink()
            with suppress(OSError):  # The folder stays if it has other files.
                os.rmdir(manager.file.parent)
            _reload(manager)


def _reload(manager: _Manager) -> None:
    try:
        subprocess.run(manager.reload, capture_output=True, timeout=_RELOAD_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        log.info("The change of %s takes effect when its daemon next starts: %s", manager.file, explain(error))
