"""The forwarder: the process behind `sojourn forward`, which relays a port on this host's loopback to a task.

The forwarder has an address of its own on the task's segment. It stays on this host and outlives the migrator, so its
connections survive the task's moves, as those of any pod do. It runs as the user, accepts connections only from that
user and root, and exits when the command does. After SIGUSR1, it exits once its connections have closed.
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


class ForwarderConfig(Record, frozen=True):
    """The configuration that a migrator passes to a new forwarder on its standard input."""

    user: User
    command_fd: int  # a pidfd of the user's `sojourn forward` command
    network_fd: int
    cgroup: str
    address: str  # the task's address
    port: int
    local_port: int


def _client_uid(table: IO[str], port: int, listening_port: int) -> int | None:
    """Return the uid of the local client that has connected from `port`. `table` is the host's /proc/net/tcp."""
    table.seek(0)
    ends = [f"0100007F:{port:04X}", f"0100007F:{listening_port:04X}"]
    return next((int(row[7]) for row in map(str.split, table) if row[1:3] == ends and row[9] != "0"), None)


def _reset_on_close(writer: asyncio.StreamWriter, resets: bool) -> None:
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Copy one direction of a connection up to its end, and then pass the end on as a normal close."""
    writer.transport.set_write_buffer_limits(0)
    while data := await reader.read(1 << 16):
        writer.write(data)
        await writer.drain()
    _reset_on_close(writer, False)
    writer.write_eof()


async def _serve(config: ForwarderConfig, listener: socket.socket, table: IO[str]) -> None:
    loop, relays = asyncio.get_running_loop(), set[asyncio.Task[None] | None]()

    async def connect() -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        try:
            return await asyncio.open_connection(_LOOPBACK, config.port)
        except ConnectionRefusedError:
            return await asyncio.open_connection(config.address, config.port)

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writers = [writer]
        relays.add(asyncio.current_task())
        with suppress(OSError, ExceptionGroup):
            # A stream that is cut off for any reason must end in a reset, so that it never looks complete.
            _reset_on_close(writer, True)
            uid = _client_uid(table, writer.get_extra_info("peername")[1], port)
            if uid in (0, config.user.uid) and len(relays) <= MAX_CONNECTIONS:
                task_reader, task_writer = await asyncio.wait_for(connect(), _CONNECT_SECONDS)
                writers.append(task_writer)
                _reset_on_close(task_writer, True)
                async with asyncio.TaskGroup() as copiers:
                    copiers.create_task(_copy(reader, task_writer))
                    copiers.create_task(_copy(task_reader, writer))
        for each in writers:
            each.transport.abort()
        relays.discard(asyncio.current_task())

    port, server = listener.getsockname()[1], await asyncio.start_server(relay, sock=listener)
    loop.add_reader(config.command_fd, os._exit, 0)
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
        cause = os.strerror(error.errno or 0)  # `create_server` appends the address to the error's own text.
        raise SojournError(f"The local port {port} cannot be had: {cause}. Choose one with --local.") from None


def main() -> None:
    """Listen on the host, enter the forwarder's network namespace, and go on in the background as the user.

    With exit status 0, standard output has the port and the PID. Otherwise it says why the forwarder could not start.
    """
    config = envelope.decode(sys.stdin.buffer.read(), ForwarderConfig)
    Cgroup(config.cgroup).enter()
    table = open("/proc/self/net/tcp")  # noqa: SIM115 (it still shows the host's sockets after setns)
    with syscalls.acting_as(config.user):
        listener = _listen(config.local_port)
    syscalls.setns(config.network_fd, syscalls.CLONE_NEWNET)
    os.close(config.network_fd)
    syscalls.become_user(config.user)
    if pid := os.fork():
        os.write(1, f"{listener.getsockname()[1]} {pid}".encode())
        os._exit(0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    asyncio.run(_serve(config, listener, table))
    os._exit(0)


if __name__ == "__main__":
    try:
        main()
    except SojournError as error:
        os.write(1, str(error).encode())
    except OSError as error:
        os.write(1, f"The forwarder could not be started: {explain(error)}.".encode())
    sys.exit(1)  # `main` never returns.
