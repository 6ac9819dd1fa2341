"""Debian's etcd, which `make test` unpacks."""

import base64
import subprocess
from pathlib import Path

PROGRAM = Path(__file__).parents[1] / ".venv/servers/usr/bin/etcd"
ROOT_PASSWORD = "for the tests alone"


def arguments(folder, address, port, scheme="http"):
    """Return the arguments of an etcd server, which listens for peers on the port after `port`."""
    url, peers = f"{scheme}://{address}:{port}", f"http://{address}:{port + 1}"
    return [
        *("--data-dir", str(folder), "--listen-client-urls", url, "--advertise-client-urls", url),
        *("--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers, "--initial-cluster", f"default={peers}"),
    ]


def enable_roles(post, user, password, prefix):
    """Give a new user a role for one prefix alone, and turn authentication on. `post` sends to etcd's gateway."""
    keys = {"key": encoded(f"{prefix}/"), "range_end": encoded(f"{prefix}0")}
    for name, secret in (("root", ROOT_PASSWORD), (user, password)):
        post("auth/user/add", {"name": name, "password": secret})
        post("auth/role/add", {"name": name})
        post("auth/user/grant", {"user": name, "role": name})
    post("auth/role/grant", {"name": user, "perm": {"permType": "READWRITE", **keys}})
    post("auth/enable", {})


def encoded(text):
    return base64.b64encode(text.encode()).decode()


def start(options):
    return subprocess.Popen(
        [PROGRAM, *options], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
