"""Controls the daemons of a host that is made of namespaces."""

import os
import re
import signal
import socket
import subprocess

from sojourn.errors import SojournError
from sojourn.messages.commands import LOCAL_SOCKET
from sojourn.rpc.zmq_transport import BALANCER_PORT
from sojourn.system.procfs import read
from sojourn_testbed.base import processes
from sojourn_testbed.base.layout import Layout, user_of
from sojourn_testbed.control import entry

_START_TIME = 19  # the index among the fields of /proc/PID/stat that follow the name


def _stat(pid: int) -> list[str]:
    return read(f"/proc/{pid}/stat").rpartition(") ")[2].split()


class Daemon:
    """Starts, stops and kills one daemon. The daemon is found through its cgroup, so no PID file can go stale."""

    def __init__(self, layout: Layout, host: str, role: str) -> None:
        self._layout, self._host, self._role = layout, host, role
        self._cgroup = layout.cgroup / host / role
        self._log = layout.logs / f"{host}-{role}.log"

    def __str__(self) -> str:
        return f"the {self._role} on {self._host}"

    def pid(self) -> int:
        """Return the PID of the oldest process in the daemon's cgroup. Any other process there is a child."""
        start_times = [(int(stat[_START_TIME]), pid) for pid in self._cgroup.processes() if (stat := _stat(pid))]
        if not start_times:
            raise SojournError(f"The {self._role} on {self._host} is not running.")
        return min(start_times)[1]

    def awake(self) -> bool:
        """Return whether the daemon is running and is not stopped by a signal."""
        return self._cgroup.populated() and _stat(self.pid())[:1] != ["T"]

    def launch(self) -> None:
        if self._cgroup.populated():
            return
        role = self._role
        command = entry.command_line(self._layout, self._host, role, user_of(role), [f"sojourn-{role}"])
        with self._log.open("ab") as log:
            subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=processes.ENVIRONMENT,
                umask=0o022,
                start_new_session=True,
                check=False,
            )

    def require_alive(self) -> None:
        if not self._cgroup.populated():
            last_line = processes.last_line(self._log.read_text(errors="replace"))
            raise SojournError(f"The {self._role} on {self._host} has died. Its log ends: {last_line or '(empty)'}")

    def wait_until_serving(self) -> None:
        processes.wait_until(self._serving, f"{self} to serve")

    def kill(self) -> None:
        processes.kill_all(self._cgroup)

    def stop(self) -> None:
        os.kill(self.pid(), signal.SIGSTOP)
        processes.wait_until(lambda: not self.awake(), f"{self} to stop")

    def cont(self) -> None:
        os.kill(self.pid(), signal.SIGCONT)

    def _serving(self) -> bool:
        self.require_alive()
        init = self._layout.init_pid(self._host)
        if self._role == "migrator":
            with socket.socket(socket.AF_UNIX) as client:
                client.setblocking(False)
                return client.connect_ex(f"/proc/{init}/root{LOCAL_SOCKET}") == 0
        if self._role == "balancer":
            sockets = read(f"/proc/{init}/net/tcp") + read(f"/proc/{init}/net/tcp6")
            return bool(re.search(rf":{BALANCER_PORT:04X} 0+:0000 0A ", sockets))
        # The monitor has no listening socket. Like every daemon, it installs a SIGTERM handler once it has accepted its
        # key and configuration.
        statuses = "".join(read(f"/proc/{pid}/status") for pid in self._cgroup.processes())
        return any(int(mask, 16) >> (signal.SIGTERM - 1) & 1 for mask in re.findall(r"SigCgt:\s*(\w+)", statuses))
