"""The table owner: a small process that runs all of the migrator's nftables commands, and outlives the migrator.

A table with the flag `owner` belongs to the netlink socket that created it. `flush ruleset` skips such a table, and no
other program can change it, but the kernel deletes it when that socket closes. The flag `persist`, which would keep the
table, needs Linux 6.9 and gives up the protection together with the socket. So this process keeps the socket open.

The process outlives upgrades too, so its protocol must not change. A client sends a script and a NUL, and shuts down
its side. The reply is `+` after a success, and otherwise nft's error message.
"""

import ctypes
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sojourn.errors import SojournError, explain

_SOCKET = Path("/run/sojourn/table-owner.sock")
_SUCCESS = b"+"
_ANSWER_SECONDS = 30.0


def is_running() -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as connection:
        try:
            connection.connect(str(_SOCKET))
        except (FileNotFoundError, ConnectionRefusedError):
            return False
    return True


def start(procs_files: Sequence[str]) -> None:
    """Start the process, in the cgroups that have these cgroup.procs files."""
    command = [sys.executable, "-I", "-m", __name__, *procs_files]
    result = subprocess.run(
        command, input="", capture_output=True, text=True, cwd="/", start_new_session=True, check=False
    )
    if result.returncode:
        raise SojournError(f"The process that owns Sojourn's nftables tables does not start: {result.stderr.strip()}")


def run(script: str) -> None:
    """Have the process run an nft script, as one transaction."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_ANSWER_SECONDS)
            connection.connect(str(_SOCKET))
            connection.sendall(script.encode() + b"\0")
            connection.shutdown(socket.SHUT_WR)
            reply = _read_all(connection)
    except OSError as error:
        raise SojournError(f"The process that owns Sojourn's tables does not answer: {explain(error)}.") from None
    if reply != _SUCCESS:
        raise SojournError(f"nft refused Sojourn's rules: {reply.decode(errors='replace') or 'It gave no reason.'}")


def remove_socket() -> None:
    _SOCKET.unlink(missing_ok=True)


def _read_all(connection: socket.socket) -> bytes:
    with connection.makefile("rb") as stream:
        return stream.read()


def _main(procs_files: Sequence[str]) -> None:
    """Listen, and go on in the background."""
    for file in procs_files:
        Path(file).write_text("0")
    library = ctypes.CDLL("libnftables.so.1")
    library.nft_ctx_new.restype, library.nft_ctx_get_error_buffer.restype = ctypes.c_void_p, ctypes.c_char_p
    context = ctypes.c_void_p(library.nft_ctx_new(0))
    library.nft_ctx_buffer_error(context)
    _SOCKET.parent.mkdir(exist_ok=True)
    remove_socket()
    os.umask(0o077)  # Only root may connect.
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(_SOCKET))
    listener.listen()
    if os.fork():
        os._exit(0)
    null = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(null, stream)
    while True:
        with suppress(OSError), listener.accept()[0] as connection:
            # A script without its final NUL was cut short by the migrator's death, and might only delete the tables.
            if (script := _read_all(connection)).endswith(b"\0"):
                failed = library.nft_run_cmd_from_buffer(context, script)
                message = library.nft_ctx_get_error_buffer(context)  # This call also empties the buffer.
                connection.sendall(message if failed else _SUCCESS)


if __name__ == "__main__":
    try:
        _main(sys.argv[1:])
    except OSError as problem:
        sys.exit(f"{problem}. It needs cgroups, and the package nftables.")
