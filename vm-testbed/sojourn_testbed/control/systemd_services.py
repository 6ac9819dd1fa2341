"""Controls a guest's daemons, which the guest's systemd runs from Sojourn's own unit files."""

from sojourn.errors import SojournError
from sojourn_testbed.base import processes
from sojourn_testbed.base.layout import PROBE, Layout
from sojourn_testbed.control import entry


class SystemdDaemon:
    """Starts, stops and kills one daemon of a QEMU guest, with the same methods as `Daemon`."""

    def __init__(self, layout: Layout, host: str, role: str) -> None:
        self._layout, self._host, self._role = layout, host, role
        self._unit = f"sojourn-{role}.service"

    def __str__(self) -> str:
        return f"the {self._role} on {self._host}"

    def pid(self) -> int:
        if not (pid := self._main_pid()):
            raise SojournError(f"The {self._role} on {self._host} is not running.")
        return pid

    def awake(self) -> bool:
        return self._layout.running(self._host) and self._state() not in ("", "T")

    def launch(self) -> None:
        self._run("start", f"systemctl start --no-block {self._unit}")

    def require_alive(self) -> None:
        if not self._main_pid():
            raise self._died_error()

    def wait_until_serving(self) -> None:
        """Wait for `systemctl start`, which returns once the daemon has told systemd that it is ready."""
        if self._run("start", f"systemctl start {self._unit} || echo failed"):
            raise self._died_error()

    def kill(self) -> None:
        """Kill the daemon, and stop its unit so that systemd does not restart it."""
        self._run("kill", f"systemctl kill --signal=KILL {self._unit}; systemctl stop {self._unit}")

    def stop(self) -> None:
        self._run("stop", f"kill -STOP {self.pid()}")
        processes.wait_until(lambda: not self.awake(), f"{self} to stop")

    def cont(self) -> None:
        self._run("continue", f"kill -CONT {self.pid()}")

    def _main_pid(self) -> int:
        return int(self._run("find", f"systemctl show --property=MainPID --value {self._unit}"))

    def _state(self) -> str:
        return self._run("find", f"cat /proc/{self._main_pid()}/stat || true").rpartition(") ")[2][:1]

    def _died_error(self) -> SojournError:
        log = self._layout.logs / f"{self._host}-{self._role}.log"
        last_line = processes.last_line(log.read_text(errors="replace")) if log.exists() else ""
        return SojournError(f"The {self._role} on {self._host} has died. Its log ends: {last_line or '(empty)'}")

    def _run(self, verb: str, script: str) -> str:
        command = entry.command_line(self._layout, self._host, PROBE, None, ["sh", "-c", script])
        return processes.check(command, f"{verb} {self}", seconds=processes.GUEST_SECONDS + 10)
