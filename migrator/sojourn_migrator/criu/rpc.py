"""One `criu swrk` process, spoken to with pycriu's RPC messages.

pycriu's own client is not used: it forks the caller, has no deadline, does not answer notifications (and so
reports false success), and dumps the caller when no PID is set.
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

GHOST_LIMIT_BYTES = 4 * GIB - 1  # for a file that is open but deleted; the field has 32 bits
SHRINK_ABOVE_BYTES = 128 * MIB  # of pages: a restore frees larger images as it reads them
_CPU_CHECKS = 5  # FPU and instructions: without them a restore succeeds on a lesser CPU, and SIGILL follows
LOG_FILE = "criu.log"
Spawn = Callable[[list[str], int], "asyncio.Future[int]"]  # arguments and a descriptor to pass on
_NOISE = re.compile(r"RLIMIT_NOFILE|(Dumping|Restoring) FAILED|killed by signal 9|exited, status=")


class CriuProcess:
    """Started ahead of its request, so that loading CRIU is no part of the freeze."""

    def __init__(self, build: CriuInstallation, images: Path, spawn: Spawn) -> None:
        self._rpc = build.module("rpc_pb2")
        self._images = images
        self._images_fd = os.open(images, os.O_RDONLY | os.O_DIRECTORY)
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        with theirs:
            arguments = [*build.command, "--no-default-config", "swrk", str(theirs.fileno())]
            self.exited = spawn(arguments, theirs.fileno())
        self.exited.add_done_callback(self._stop_listening)
        self.vanished = False  # it has ended with no last word, and so without undoing anything
        self._unsent = False

    def options(self) -> Any:
        """Those that a dump and a restore share."""
        return self._rpc.criu_opts(
            images_dir_fd=self._images_fd,
            log_file=LOG_FILE,
            log_level=2,
            notify_scripts=True,
            tcp_established=True,
            file_locks=True,
            cpu_cap=_CPU_CHECKS,
            ghost_limit=GHOST_LIMIT_BYTES,
            manage_cgroups_mode=self._rpc.IGNORE,  # the default mode silently drops limits; pods bring their own
            network_lock=self._rpc.SKIP,  # the pod's link is the lock
        )

    def ask(self, kind: str, options: Any) -> None:
        self._send(self._rpc.criu_req(type=getattr(self._rpc, kind), opts=options))

    async def notification(self, timeout_seconds: float) -> str | None:
        """The next one, which `answer` must follow; None once CRIU has succeeded. A failure is raised."""
        try:
            async with asyncio.timeout(timeout_seconds):
                data = await asyncio.get_running_loop().sock_recv(self._socket, 1 << 16)
        except TimeoutError:
            raise SojournError(f"CRIU was silent for {timeout_seconds:.0f} s.", ErrorKind.CRIU) from None
        except OSError:
            data = b""
        if not data:
            self.vanished = True
            raise SojournError(f"CRIU ended unexpectedly{self._errors()}.", ErrorKind.CRIU)
        response = self._rpc.criu_resp.FromString(data)
        if response.type == self._rpc.NOTIFY:
            return str(response.notify.script)
        if not response.success:
            causes = self._errors() or f": {response.cr_errmsg.strip()}"
            # CRIU has no error codes, so its log is the only place that tells this passing failure from the rest.
            kind = ErrorKind.CONNECTION_IN_FLIGHT if "In-flight connection" in causes else ErrorKind.CRIU
            raise SojournError(f"CRIU failed{causes}.", kind)
        return None

    def answer(self, proceed: bool = True, external: Sequence[str] = ()) -> None:
        """CRIU takes `external` only in the answer to query-ext-files."""
        options = self._rpc.criu_opts(images_dir_fd=-1, external=external) if external else None
        self._send(self._rpc.criu_req(type=self._rpc.NOTIFY, notify_success=proceed, opts=options))

    def require_alive(self) -> None:
        """A dying process hangs up before it lets go of those that it traces. So until now it has had them."""
        if syscalls.poll(self._socket.fileno(), select.POLLRDHUP):
            self.vanished = True
            raise SojournError("CRIU ended unexpectedly.", ErrorKind.CRIU)

    async def has_heard(self) -> bool:
        """False if it has died without reading the last answer: the kernel then resets the connection."""
        while any(fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4))) and not self.exited.done():
            await asyncio.sleep(0.0005)
        return not (self._unsent or self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))

    def log(self) -> str:
        return read(str(self._images / LOG_FILE))

    def keep_log(self) -> None:
        """Copies it into the working folder, since the images' folder is about to be emptied."""
        with suppress(OSError):
            if text := self.log():
                Path(LOG_FILE).write_text(text)

    def close(self) -> None:
        """CRIU gives up at its next notification. It is never killed: that can leave its code inside the task."""
        if self._socket.fileno() >= 0:
            self._socket.close()
            os.close(self._images_fd)

    def _send(self, request: Any) -> None:
        try:
            self._socket.send(request.SerializeToString())
        except OSError:  # CRIU has gone, which the next notification reports
            self._unsent = True

    def _stop_listening(self, _: object) -> None:
        """The half-made processes of a restore have its end of the socket too, and would wait for it for ever."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def _errors(self) -> str:
        # The response holds only the first error logged, and that is often a harmless one.
        lines = re.findall(r"Error \([^)]*\): (.*)", self.log())
        causes = [line.strip().rstrip(".")[:200] for line in lines if not _NOISE.search(line)]
        return f": {'; '.join(causes[:2])}" if causes else ""
