"""Runs a packet that is a command, on its worker. No shell is involved."""

import errno
import os
import select
import signal
from contextlib import suppress

from sojourn.packets.frames import MAX_BYTES, SECRET_VARIABLE, PacketResult
from sojourn.text import MIB

_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_TOO_MUCH_OUTPUT = f"Its output is over the limit of {MAX_BYTES // MIB} MiB. Write it to a shared file."


def initial_environment() -> dict[bytes, bytes]:
    """Return the environment that this process was started with, without the pool's secret.

    `os.environ` would not do, because Python adds LC_CTYPE to it.
    """
    with open("/proc/self/environ", "rb") as file:
        pairs = (entry.partition(b"=") for entry in file.read().split(b"\0"))
    return {name: value for name, _, value in pairs if name and name != SECRET_VARIABLE.encode()}


def run(arguments: list[bytes], input_data: bytes, environment: dict[bytes, bytes]) -> PacketResult:
    (stdin, input_fd), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
    ours = {input_fd, out, err}
    try:
        try:
            actions = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate((stdin, stdout, stderr))]
            pid = _spawn(arguments, environment, actions)
        except OSError as error:
            problem = f"{arguments[0].decode(errors='replace')[:200]} cannot be run: {error.strerror}."
            return PacketResult(status=127 if error.errno == errno.ENOENT else 126, problem=problem)
        finally:
            for fd in (stdin, stdout, stderr):
                os.close(fd)
        outputs = _communicate(input_fd, input_data, (out, err), ours)
    finally:
        for fd in ours:
            os.close(fd)
    if outputs is None:
        os.kill(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if outputs is None:
        return PacketResult(problem=_TOO_MUCH_OUTPUT)
    return PacketResult(*outputs, status=status if status >= 0 else 128 - status)


def _spawn(arguments: list[bytes], environment: dict[bytes, bytes], actions: list[tuple[int, int, int]]) -> int:
    if not arguments[0]:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    try:
        return os.posix_spawnp(arguments[0], arguments, environment, file_actions=actions, setsigdef=_IGNORED_BY_PYTHON)
    except OSError as error:
        if error.errno == errno.ENOEXEC:
            error.strerror = "it is not an executable for this host, and has no #! line"
        raise


def _communicate(
    input_fd: int, input_data: bytes, outputs: tuple[int, int], open_fds: set[int]
) -> tuple[bytes, bytes] | None:
    """Write the command's input, and return its output and errors, or None if they exceed the size limit."""
    parts: dict[int, list[bytes]] = {fd: [] for fd in outputs}
    poller, rest, bytes_left = select.poll(), memoryview(input_data), MAX_BYTES
    os.set_blocking(input_fd, False)
    for fd in open_fds:
        poller.register(fd, select.POLLOUT if fd == input_fd else select.POLLIN)
    while open_fds:
        for fd, _ in poller.poll():
            more = False
            if fd == input_fd:
                with suppress(BrokenPipeError):  # The command need not read its input.
                    more = bool(rest := rest[os.write(fd, rest) :])
            elif more := bool(data := os.read(fd, 1 << 16)):
                parts[fd].append(data)
                if (bytes_left := bytes_left - len(data)) < 0:
                    return None
            if not more:
                poller.unregister(fd)
                open_fds.remove(fd)
                os.close(fd)
    return b"".join(parts[outputs[0]]), b"".join(parts[outputs[1]])
