"""A host's daemons. Each is known by its cgroup, so there is no PID file to go stale."""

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

_START_TIME = 19  # among the fields of /proc/PID/stat that follow the name


def _stat(pid: int) -> list[str]:
    return read(f"/proc/{pid}/stat").rpartition(") ")[2].split()


class Daemon:
    def __init__(self, layout: Layout, host: str, role: str) -> None:
        self._layout, self._host, self._role = layout, host, role
        self._cgroup = layout.cgroup / host / role
        self._log = layout.logs / f"{host}-{role}.log"

    def __str__(self) -> str:
        return f"the {self._role} on {self._host}"

    def pid(self) -> int:
        """The oldest process in the cgroup: any other is a child."""
        ages = [(int(stat[_START_TIME]), pid) for pid in self._cgroup.processes() if (stat := _stat(pid))]
        if not ages:
            raise SojournError(f"The {self._role} on {self._host} is not running.")
        return min(ages)[1]

    def awake(self) -> bool:
        return self._cgroup.populated() and _stat(self.pid())[:1] != ["T"]

    def launch(self) -> None:
        if self._cgroup.populated():
            return
        command = entry.command_line(
            self._layout, self._host, self._role, user_of(self._role), [f"sojourn-{self._role}"]
        )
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
            words = processes.last_line(self._log.read_text(errors="replace"))
            raise SojournError(f"The {self._role} on {self._host} has died. Its log ends: {words or '(empty)'}")

    def wait_until_serving(self) -> None:
        processes.wait_until(self._serving, f"{self} to serve")

    def kill(self) -> None:
        processes.end(self._cgroup)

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
        # The monitor listens nowhere. Like every daemon, it catches SIGTERM once its key and configuration have passed.
        statuses = "".join(read(f"/proc/{pid}/status") for pid in self._cgroup.processes())
        return any(int(mask, 16) >> (signal.SIGTERM - 1) & 1 for mask in re.findall(r"SigCgt:\s*(\w+)", statuses))
