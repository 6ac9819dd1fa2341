"""Lets a pod reach a DNS resolver on its host's loopback (systemd-resolved, dnsmasq) at the same address.

The pod reaches any other resolver as it reaches the rest of the site's network.
"""

import asyncio
import re
import socket
from contextlib import suppress

from sojourn.background import spawn
from sojourn.system.procfs import read
from sojourn_migrator.linux.namespaces import in_network
from sojourn_migrator.network import interface_names

_QUERY_SECONDS = 10.0
_MAX_CONCURRENT_QUERIES = 64
_MAX_BYTES = 65535


def start(network_fd: int) -> None:
    """Listen in the pod on each loopback address in the host's resolv.conf, and forward the queries to the host."""
    for address in set(re.findall(r"^nameserver\s+(127(?:\.\d+){3}|::1)\s*$", read("/etc/resolv.conf"), re.M)):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with suppress(OSError):  # Skip an address that cannot be bound, as the host does.
            with in_network(network_fd):
                datagrams = socket.socket(family, socket.SOCK_DGRAM)
                datagrams.bind((address, interface_names.DNS_PORT))
                streams = socket.create_server((address, interface_names.DNS_PORT), family=family)
            for listener, serve in ((datagrams, _serve_datagrams), (streams, _serve_streams)):
                listener.setblocking(False)
                spawn(serve(listener, address))


async def _serve_datagrams(listener: socket.socket, address: str) -> None:
    loop, slots = asyncio.get_running_loop(), asyncio.Semaphore(_MAX_CONCURRENT_QUERIES)

    async def forward(query: bytes, client: tuple[str, int]) -> None:
        with suppress(OSError), socket.socket(listener.family, socket.SOCK_DGRAM) as upstream:
            upstream.setblocking(False)
            upstream.connect((address, interface_names.DNS_PORT))
            upstream.send(query)
            listener.sendto(await asyncio.wait_for(loop.sock_recv(upstream, _MAX_BYTES), _QUERY_SECONDS), client)
        slots.release()

    while await slots.acquire():
        spawn(forward(*await loop.sock_recvfrom(listener, _MAX_BYTES)))


async def _serve_streams(listener: socket.socket, address: str) -> None:
    loop, slots = asyncio.get_running_loop(), asyncio.Semaphore(_MAX_CONCURRENT_QUERIES)

    async def pump(source: socket.socket, sink: socket.socket) -> None:
        while data := await loop.sock_recv(source, _MAX_BYTES):
            await loop.sock_sendall(sink, data)
        sink.shutdown(socket.SHUT_WR)

    async def forward(client: socket.socket) -> None:
        with suppress(OSError), client, socket.socket(listener.family) as upstream:
            upstream.setblocking(False)
            async with asyncio.timeout(_QUERY_SECONDS):
                await loop.sock_connect(upstream, (address, interface_names.DNS_PORT))
                await asyncio.gather(pump(client, upstream), pump(upstream, client), return_exceptions=True)
        slots.release()

    while await slots.acquire():
        spawn(forward((await loop.sock_accept(listener))[0]))
