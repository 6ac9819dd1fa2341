"""Gives a command on this host an address on its user's segment: for `sojourn forward`, or for a pool of workers."""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from ipaddress import IPv4Address, IPv4Interface

from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import commands
from sojourn.model.tasks import TaskInfo, TaskSpec
from sojourn.rpc import envelope
from sojourn.system.cgroups import Cgroup
from sojourn_migrator.cluster.task_locator import TaskLocator
from sojourn_migrator.linux import process_info, syscalls
from sojourn_migrator.network import forwarder, interface_names, overlay, segment_listener
from sojourn_migrator.service.peer_credentials import Caller
from sojourn_migrator.tasks.handle import KEEPER_SECONDS
from sojourn_migrator.tasks.manager import TaskManager

MAX_FORWARDERS = 64  # Segment listeners count too.
FORWARDERS_CGROUP = "docks"  # The name of the forwarders' cgroup, which is among those of the keepers.


class ForwardCommands:
    """Starts the forwarders and creates the segment listeners that this host's commands ask for."""

    def __init__(self, tasks: TaskManager, locator: TaskLocator) -> None:
        self._tasks, self._environment, self._locator = tasks, tasks.environment, locator

    async def forward(self, caller: Caller, request: commands.Forward) -> commands.Forwarder:
        (task,) = await self._locator.find(request.task, caller.user)
        if task.ended:
            raise SojournError(f"{task.task} has ended.", ErrorKind.REFUSED)
        if self._tasks.in_cgroup(process_info.cgroup_of(caller.pid)):
            raise SojournError(f"A task needs no forward: it can connect to {task.hostname} itself.", ErrorKind.USAGE)
        spec = await self._allocate(caller, "A forward")
        return await asyncio.to_thread(self._start, caller, task, spec.address, request)

    async def listen(self, caller: Caller, request: commands.ListenOnSegment) -> int:
        if self._tasks.in_cgroup(process_info.cgroup_of(caller.pid)):
            raise SojournError("A task needs no segment listener: it has an address of its own.", ErrorKind.USAGE)
        spec, network = await self._allocate(caller, "A pool of workers"), self._environment.overlay
        return await asyncio.to_thread(segment_listener.create_listener, network, caller.pid, spec, request)

    async def _allocate(self, caller: Caller, what: str) -> TaskSpec:
        """Get an address on the caller's segment from the balancer."""
        if len(overlay.forwarder_addresses()) >= MAX_FORWARDERS:
            raise SojournError(f"{MAX_FORWARDERS} forwards and pools are open on this host already.", ErrorKind.REFUSED)
        request = commands.Allocate(caller.user, ())
        return (await self._locator.require_balancer(request, caller.user, f"{what} needs an address.")).spec

    def _start(self, caller: Caller, task: TaskInfo, address: str, request: commands.Forward) -> commands.Forwarder:
        """Create a forwarder's network namespace and link, and start its process. This blocks."""
        link = interface_names.forwarder_link_of(IPv4Interface(address).ip)
        cgroup = Cgroup(self._environment.config.local.keeper_cgroup) / FORWARDERS_CGROUP
        cgroup.create()
        with ExitStack() as stack:
            stack.callback(os.close, command := os.pidfd_open(caller.pid))
            stack.callback(os.close, network := self._environment.overlay.make_namespace(link, address, task.segment))
            overlay.in_new_thread(lambda: _route_loopback_to(network, IPv4Address(task.address)))
            syscalls.set_link(link, up=True)
            ports = request.port, request.local_port
            config = forwarder.ForwarderConfig(caller.user, command, network, cgroup.path, task.address, *ports)
            result = subprocess.run(
                [sys.executable, "-I", "-m", forwarder.__name__],
                input=envelope.encode(config),
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                pass_fds=[command, network],
                start_new_session=True,
                timeout=KEEPER_SECONDS,
                check=False,
            )
        if result.returncode:
            raise SojournError(result.stdout.decode(errors="replace") or "The forwarder did not start. Try again.")
        return commands.Forwarder(*map(int, result.stdout.split()))


def _route_loopback_to(network_fd: int, task: IPv4Address) -> None:
    """Route 127.0.0.1 to the task, since most servers listen only there. Unlike NAT, this has no state to lose."""
    syscalls.setns(network_fd, syscalls.CLONE_NEWNET)
    with overlay.netlink() as handle:
        handle.addr("del", index=1, address="127.0.0.1", prefixlen=8)
        handle.route("add", dst="127.0.0.1/32", gateway=str(task), oif=socket.if_nametoindex(interface_names.POD_LINK))
