"""Drives one `criu swrk` process with pycriu's RPC messages.

pycriu's own client is not used: it forks the caller, has no deadline, does not answer notifications (and so reports
false success), and dumps the caller when no PID is set.
"""

import asyncio
import fcntl
import os
import re
import select
import socket
import termios
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sojourn.errors import ErrorKind, SojournError
from sojourn.system.procfs import read
from sojourn.text import GIB, MIB
from sojourn_migrator.criu.installation import CriuInstallation
from sojourn_migrator.linux import syscalls

GHOST_LIMIT_BYTES = 4 * GIB - 1  # The largest file that may be open but deleted. CRIU's field has 32 bits.
SHRINK_ABOVE_BYTES = 128 * MIB  # With more pages than this, a restore frees the images as it reads them.
# Check the FPU and the instruction sets. Otherwise a restore succeeds on a lesser CPU, and SIGILL follows.
_CPU_CHECKS = 5
LOG_FILE = "criu.log"
# A function that starts CRIU with these arguments, passes it this descriptor, and returns its future exit status.
Spawn = Callable[[list[str], int], "asyncio.Future[int]"]
_UNINFORMATIVE = re.compile(r"RLIMIT_NOFILE|(Dumping|Restoring) FAILED|killed by signal 9|exited, status=")


class CriuProcess:
    """One CRIU process, which does one dump or restore. It is started early, so that it loads before the freeze."""

    def __init__(self, criu: CriuInstallation, images: Path, spawn: Spawn) -> None:
        self._rpc = criu.module("rpc_pb2")
        self._images = images
        self._images_fd = os.open(images, os.O_RDONLY | os.O_DIRECTORY)
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        with theirs:
            arguments = [*criu.command, "--no-default-config", "swrk", str(theirs.fileno())]
            self.exited = spawn(arguments, theirs.fileno())
        self.exited.add_done_callback(self._stop_listening)
        self.has_crashed = False  # Whether CRIU has died without a response, and so without undoing anything.
        self._send_failed = False

    def options(self) -> Any:
        """Return the options that a dump and a restore share."""
        return self._rpc.criu_opts(
            images_dir_fd=self._images_fd,
            log_file=LOG_FILE,
            log_level=2,
            notify_scripts=True,
            tcp_established=True,
            file_locks=True,
            cpu_cap=_CPU_CHECKS,
            ghost_limit=GHOST_LIMIT_BYTES,
            # The default mode silently drops limits, and each pod has its own cgroup anyway.
            manage_cgroups_mode=self._rpc.IGNORE,
            network_lock=self._rpc.SKIP,  # Taking the pod's link down already blocks traffic.
        )

    def send_request(self, kind: str, options: Any) -> None:
        self._send(self._rpc.criu_req(type=getattr(self._rpc, kind), opts=options))

    async def notification(self, timeout_seconds: float) -> str | None:
        """Return the name of CRIU's next notification, or None once CRIU has succeeded. Raise an error if it fails.

        CRIU pauses at each notification until `answer` is called.
        """
        try:
            async with asyncio.timeout(timeout_seconds):
                data = await asyncio.get_running_loop().sock_recv(self._socket, 1 << 16)
        except TimeoutError:
            raise SojournError(f"CRIU was silent for {timeout_seconds:.0f} s.", ErrorKind.CRIU) from None
        except OSError:
            data = b""
        if not data:
            self.has_crashed = True
            raise SojournError(f"CRIU ended unexpectedly{self._errors()}.", ErrorKind.CRIU)
        response = self._rpc.criu_resp.FromString(data)
        if response.type == self._rpc.NOTIFY:
            return str(response.notify.script)
        if not response.success:
            causes = self._errors() or f": {response.cr_errmsg.strip()}"
            # CRIU has no error codes, so only its log distinguishes this transient failure from the others.
            kind = ErrorKind.CONNECTION_IN_FLIGHT if "In-flight connection" in causes else ErrorKind.CRIU
            raise SojournError(f"CRIU failed{causes}.", kind)
        return None

    def answer(self, proceed: bool = True, external: Sequence[str] = ()) -> None:
        """Answer the last notification. CRIU accepts `external` only in the answer to query-ext-files."""
        options = self._rpc.criu_opts(images_dir_fd=-1, external=external) if external else None
        self._send(self._rpc.criu_req(type=self._rpc.NOTIFY, notify_success=proceed, opts=options))

    def require_alive(self) -> None:
        """Raise an error if CRIU has hung up.

        A dying process closes its socket before it releases the processes that it traces. If this method returns, the
        task has therefore been stopped until now.
        """
        if syscalls.poll(self._socket.fileno(), select.POLLRDHUP):
            self.has_crashed = True
            raise SojournError("CRIU ended unexpectedly.", ErrorKind.CRIU)

    async def has_read_answer(self) -> bool:
        """Wait until CRIU has read the last answer. Return False if it died first, which resets the connection."""
        while any(fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4))) and not self.exited.done():
            await asyncio.sleep(0.0005)
        return not (self._send_failed or self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))

    def log(self) -> str:
        return read(str(self._images / LOG_FILE))

    def save_log(self) -> None:
        """Copy CRIU's log into the working folder, because the folder of images is about to be emptied."""
        with suppress(OSError):
            if text := self.log():
                Path(LOG_FILE).write_text(text)

    def close(self) -> None:
        """Hang up, so that CRIU gives up at its next notification. Killing CRIU could leave its code in the task."""
        if self._socket.fileno() >= 0:
            self._socket.close()
            os.close(self._images_fd)

    def _send(self, request: Any) -> None:
        try:
            self._socket.send(request.SerializeToString())
        except OSError:  # CRIU has gone, which the next call of `notification` reports.
            self._send_failed = True

    def _stop_listening(self, _: object) -> None:
        """End any wait for a message, now that CRIU has exited.

        The half-restored processes also have CRIU's end of the socket, and would keep it open while they wait for CRIU
        for ever.
        """
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def _errors(self) -> str:
        # The response holds only the first error logged, and that is often a harmless one.
        lines = re.findall(r"Error \([^)]*\): (.*)", self.log())
        causes = [line.strip().rstrip(".")[:200] for line in lines if not _UNINFORMATIVE.search(line)]
        return f": {'; '.join(causes[:2])}" if causes else ""
