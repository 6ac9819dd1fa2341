"""The migrator's side of `sojourn forward`: gives a dock its link and its namespace, and starts it."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from ipaddress import IPv4Address, IPv4Interface

from sojourn.errors import SojournError
from sojourn.messages import commands
from sojourn.model.record import User
from sojourn.model.tasks import TaskInfo
from sojourn.rpc import envelope
from sojourn.system.cgroups import Cgroup
from sojourn_migrator.linux import syscalls
from sojourn_migrator.network import forwarder, interface_names
from sojourn_migrator.network.overlay import in_new_thread, netlink
from sojourn_migrator.tasks.environment import PodEnvironment
from sojourn_migrator.tasks.handle import KEEPER_SECONDS

DOCKS = "docks"  # their cgroup, among the keepers'


def start_forwarder(
    environment: PodEnvironment, user: User, command_pid: int, task: TaskInfo, address: str, request: commands.Forward
) -> commands.Forwarder:
    """Blocks."""
    link, cgroup = (
        interface_names.forwarder_link_of(IPv4Interface(address).ip),
        Cgroup(environment.config.local.keeper_cgroup) / DOCKS,
    )
    cgroup.create()
    with ExitStack() as stack:
        stack.callback(os.close, command := os.pidfd_open(command_pid))
        stack.callback(os.close, network := environment.overlay.make_namespace(link, address, task.segment))
        in_new_thread(lambda: _lead_loopback_to(network, IPv4Address(task.address)))
        syscalls.set_link(link, up=True)
        orders = forwarder.ForwarderConfig(
            user, command, network, cgroup.path, task.address, request.port, request.local_port
        )
        said = subprocess.run(
            [sys.executable, "-I", "-m", forwarder.__name__],
            input=envelope.encode(orders),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=[command, network],
            start_new_session=True,
            timeout=KEEPER_SECONDS,
            check=False,
        ).stdout.decode(errors="replace")
    if not said[:1].isdigit():
        raise SojournError(said or "The relay ended as it started. Try again.")
    return commands.Forwarder(*map(int, said.split()))


def _lead_loopback_to(network_fd: int, task: IPv4Address) -> None:
    """Most servers listen on the loopback alone. With no translation there is no state that a move could lose."""
    syscalls.setns(network_fd, syscalls.CLONE_NEWNET)
    with netlink() as handle:
        handle.addr("del", index=1, address="127.0.0.1", prefixlen=8)
        handle.route("add", dst="127.0.0.1/32", gateway=str(task), oif=socket.if_nametoindex(interface_names.POD_LINK))
