"""The relay behind `sojourn forward`: a port on this host's loopback, and an address of its own on the task's segment.

It stays where it is and outlives the migrator, so its connections survive the task's moves as any pod's do. It runs as
the user, lets nobody else in, and ends with the command. SIGUSR1 has it end once its connections have.
"""

import asyncio
import os
import signal
import socket
import struct
import sys
from contextlib import suppress
from typing import IO

from sojourn.errors import SojournError, explain
from sojourn.model.record import Record, User
from sojourn.rpc import envelope
from sojourn.system.cgroups import Cgroup
from sojourn_migrator.linux import syscalls

MAX_CONNECTIONS = 256
_CONNECT_SECONDS = 120.0
_LOOPBACK = "127.0.0.1"


class Orders(Record, frozen=True):
    user: User
    command_fd: int  # a pidfd
    network_fd: int
    cgroup: str
    address: str  # the task's
    port: int
    local_port: int


def _owner(table: IO[str], port: int, listening_port: int) -> int | None:
    table.seek(0)
    ends = [f"0100007F:{port:04X}", f"0100007F:{listening_port:04X}"]
    return next((int(row[7]) for row in map(str.split, table) if row[1:3] == ends and row[9] != "0"), None)


def _reset_on_close(writer: asyncio.StreamWriter, resets: bool) -> None:
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    writer.transport.set_write_buffer_limits(0)
    while data := await reader.read(1 << 16):
        writer.write(data)
        await writer.drain()
    _reset_on_close(writer, False)
    writer.write_eof()


async def _serve(orders: Orders, listener: socket.socket, table: IO[str]) -> None:
    loop, relays = asyncio.get_running_loop(), set[asyncio.Task[None] | None]()

    async def dial() -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        try:
            return await asyncio.open_connection(_LOOPBACK, orders.port)
        except ConnectionRefusedError:
            return await asyncio.open_connection(orders.address, orders.port)

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ends = [writer]
        relays.add(asyncio.current_task())
        with suppress(OSError, ExceptionGroup):
            _reset_on_close(writer, True)  # so that no stream which is cut short, by whatever, looks whole
            caller = _owner(table, writer.get_extra_info("peername")[1], port)
            if caller in (0, orders.user.uid) and len(relays) <= MAX_CONNECTIONS:
                far_reader, far_writer = await asyncio.wait_for(dial(), _CONNECT_SECONDS)
                ends.append(far_writer)
                _reset_on_close(far_writer, True)
                async with asyncio.TaskGroup() as pumps:
                    pumps.create_task(_pump(reader, far_writer))
                    pumps.create_task(_pump(far_reader, writer))
        for end in ends:
            end.transport.abort()
        relays.discard(asyncio.current_task())

    port, server = listener.getsockname()[1], await asyncio.start_server(relay, sock=listener)
    loop.add_reader(orders.command_fd, os._exit, 0)
    task_ended = asyncio.Event()
    loop.add_signal_handler(signal.SIGUSR1, task_ended.set)
    await task_ended.wait()
    server.close()
    while relays:
        await asyncio.sleep(0.1)


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((_LOOPBACK, port))
    except OSError as error:
        cause = explain(error).partition(" (")[0]
        raise SojournError(f"The local port {port} cannot be had: {cause}. Choose one with --local.") from None


def main() -> None:
    orders = envelope.decode(sys.stdin.buffer.read(), Orders)
    Cgroup(orders.cgroup).enter()
    table = open("/proc/self/net/tcp")  # noqa: SIM115 (it stays the host's)
    with syscalls.acting_as(orders.user):
        listener = _listen(orders.local_port)
    syscalls.setns(orders.network_fd, syscalls.CLONE_NEWNET)
    os.close(orders.network_fd)
    syscalls.become(orders.user)
    if os.fork():
        os._exit(0)
    os.write(1, f"{listener.getsockname()[1]} {os.getpid()}".encode())
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    asyncio.run(_serve(orders, listener, table))
    os._exit(0)


if __name__ == "__main__":
    try:
        main()
    except SojournError as error:
        os.write(1, str(error).encode())
    except OSError as error:
        os.write(1, f"The relay could not be started: {explain(error)}.".encode())
