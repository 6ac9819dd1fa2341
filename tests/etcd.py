"""Debian's etcd, which `make test` unpacks."""

import subprocess
from pathlib import Path

PROGRAM = Path(__file__).parents[1] / ".venv/servers/usr/bin/etcd"


def arguments(folder, address, port, scheme="http"):
    """Return the arguments of an etcd server, which listens for peers on the port after `port`."""
    url, peers = f"{scheme}://{address}:{port}", f"http://{address}:{port + 1}"
    return [
        *("--data-dir", str(folder), "--listen-client-urls", url, "--advertise-client-urls", url),
        *("--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers, "--initial-cluster", f"default={peers}"),
    ]


def start(options):
    return subprocess.Popen(
        [PROGRAM, *options], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
