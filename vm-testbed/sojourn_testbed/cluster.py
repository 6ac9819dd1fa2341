"""The interface through which the command, the demo, the tests and the benchmarks drive a testbed."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec

from sojourn.config.paths import CRIU_FOLDER
from sojourn.errors import ErrorKind, SojournError
from sojourn.model.hosts import HostInfo, HostState
from sojourn.system import loop_numbers
from sojourn_testbed.base import installation, processes
from sojourn_testbed.base.layout import BALANCER_HOST, OWNER, PROBE, ROOT, Layout, require_root, roles_of
from sojourn_testbed.control import entry, power
from sojourn_testbed.control.daemons import Daemon
from sojourn_testbed.control.systemd_services import SystemdDaemon
from sojourn_testbed.host import network, provisioning
from sojourn_testbed.qemu import guest_disk, image, machine, systems

MAX_HOSTS = 32
MIN_SHARE = 0.1  # The kernel's smallest quota is 1 ms, and the period is 10 ms.


class Cluster:
    """Controls the testbed with the given name. All of the testbed's state is outside this process."""

    def __init__(self, name: str) -> None:
        self._layout = Layout(name)
        self.name, self.shared, self.logs = name, self._layout.shared, self._layout.logs

    def up(
        self,
        hosts: int = 3,
        cpus: float | None = None,
        config: Path | None = None,
        first_core: int = 0,
        *,
        guests: Sequence[str] = (),
        bare: bool = False,
    ) -> None:
        """Start the testbed, and return once every host is up.

        With `cpus`, the hosts are pinned to the cores in turn, starting at `first_core`. With `guests`, the hosts are
        QEMU guests, and get those systems in turn. With `bare`, they belong to no cluster and run no daemons.
        """
        if not 1 <= hosts <= MAX_HOSTS:
            raise SojournError(f"A testbed has from 1 to {MAX_HOSTS} hosts, not {hosts}.", ErrorKind.USAGE)
        if cpus is not None and not MIN_SHARE <= cpus <= 1:
            raise SojournError(f"A host's share of a core is from {MIN_SHARE} to 1, not {cpus:g}.", ErrorKind.USAGE)
        if guests and cpus is not None:
            raise SojournError("A guest has one emulated core, which --cpus cannot cap.", ErrorKind.USAGE)
        settings = provisioning.read_settings(config)
        wanted = [systems.named(name) for name in guests]
        require_root()
        _set_up_criu()
        if guests:
            machine.require_qemu()
            guest_disk.require_portable()
        for system in wanted:
            image.ensure_built(system)
        names, cores = [f"h{number}" for number in range(1, hosts + 1)], sorted(os.sched_getaffinity(0))
        self._claim_folder()
        try:
            for folder in (ROOT, self._layout.folder, self.shared, self.logs):
                folder.mkdir(exist_ok=True)
                folder.chmod(0o1777 if folder == self.shared else 0o755)
            if guests:
                self._layout.guests_mark.touch()
            if bare:
                self._layout.bare_mark.touch()
            for index, host in enumerate(names, first_core):
                self._layout.record(host).mkdir(0o700, parents=True)
                if guests:
                    systems.save(self._layout, host, guests[(index - first_core) % len(guests)])
                if cpus is not None:
                    power.save_cap(self._layout, host, power.CpuCap(cores[index % len(cores)], cpus))
            provisioning.configure(self._layout, settings)
            if not bare:
                provisioning.create_members(self._layout)
            installation.precompile()
            power.start_site(self._layout)
            self._start_all(names, 4 * len(cores))
            if not bare:
                self._wait_until_up(names)
        except BaseException:
            self.down()
            raise

    def down(self) -> None:
        """End the testbed, or remove the remains of one that died. Do nothing if there is no testbed."""
        require_root()
        processes.kill_and_remove(self._layout.cgroup)
        loop_numbers.remove_unused()
        with suppress(FileNotFoundError):
            shutil.rmtree(self._layout.folder)
        with suppress(OSError):  # The folder may contain other testbeds.
            ROOT.rmdir()

    def argv(self, host: str, command: Sequence[str], user: str | None = None, *, as_owner: bool = True) -> list[str]:
        """Return a command line that acts like `exec`. Unless `as_owner`, it is neither capped nor counted as load."""
        return entry.command_line(self._layout, host, OWNER if as_owner else PROBE, user, command)

    def crash(self, host: str) -> None:
        self._layout.require(host)
        power.switch_off(self._layout, host)

    def boot(self, host: str, processor: str | None = None) -> None:
        """Restart a crashed host. `processor` sets a guest's processor for this boot, in the syntax of QEMU's -cpu."""
        self._layout.require(host)
        if processor is not None and not self._layout.has_guests:
            raise SojournError("Only a host of the qemu backend can be given another processor.", ErrorKind.USAGE)
        if self._layout.running(host):
            raise SojournError(f"{host} is running already. To restart it, crash it first.")
        try:
            power.switch_off(self._layout, host)  # Clean up first, in case the host's init died by itself.
            self._start(host, processor)
        except BaseException:
            power.switch_off(self._layout, host)
            raise
        cut_off = host != BALANCER_HOST and (self._cable(host).is_cut or self._cable(BALANCER_HOST).is_cut)
        if not (cut_off or self._layout.is_bare) and self._daemon(BALANCER_HOST, "balancer").awake():
            self._wait_until_up([host])

    def cut(self, host: str) -> None:
        self._cable(host).set_cut(True)

    def heal(self, host: str) -> None:
        self._cable(host).set_cut(False)

    def throttle(self, host: str, rate: str) -> None:
        self._cable(host).set_rate(network.parse_rate(rate))

    def daemon(self, host: str, role: str, action: str) -> None:
        daemon = self._daemon(host, role)
        self._layout.init_pid(host)  # This raises an error if the host has crashed.
        match action:
            case "kill":
                daemon.kill()
            case "stop":
                daemon.stop()
            case "cont":
                daemon.cont()
            case "start":
                daemon.launch()
                daemon.wait_until_serving()
            case _:
                raise SojournError(f"There is no action {action}. Use kill, stop, cont or start.", ErrorKind.USAGE)

    def daemon_pid(self, host: str, role: str) -> int:
        """Return a daemon's PID as the machine sees it, or for a guest, as the guest sees it."""
        return self._daemon(host, role).pid()

    def _cable(self, host: str) -> network.Cable:
        self._layout.require(host)
        return network.Cable(self._layout, host)

    def _daemon(self, host: str, role: str) -> Daemon | SystemdDaemon:
        self._layout.require(host)
        if role not in roles_of(host):
            raise SojournError(f"{host} has no {role}. It has: {', '.join(roles_of(host))}.", ErrorKind.USAGE)
        return (SystemdDaemon if self._layout.has_guests else Daemon)(self._layout, host, role)

    def _claim_folder(self) -> None:
        try:
            self._layout.folder.mkdir(parents=True)
        except FileExistsError:
            advice = "End it with `sojourn-testbed down`, or name another with SOJOURN_TESTBED."
            raise SojournError(f"The testbed {self.name} is up already. {advice}") from None

    def _start_all(self, hosts: list[str], at_once: int) -> None:
        # Guests boot in parallel by themselves. With threads, ^C would have to wait minutes for them.
        if self._layout.has_guests:
            for host in hosts:
                guest_disk.make(self._layout, host)
                power.switch_on(self._layout, host)
            for host in hosts:
                self._start_daemons(host)
        else:
            with ThreadPoolExecutor(at_once) as threads:
                list(threads.map(self._start, hosts))

    def _start(self, host: str, processor: str | None = None) -> None:
        power.switch_on(self._layout, host, processor)
        self._start_daemons(host)

    def _start_daemons(self, host: str) -> None:
        if self._layout.is_bare:  # There are no daemons to start, but a guest must finish booting.
            processes.check(self.argv(host, ["true"], as_owner=False), f"reach {host}", seconds=processes.GUEST_SECONDS)
            return
        daemons = [self._daemon(host, role) for role in roles_of(host)]
        for daemon in daemons:
            daemon.launch()
        for daemon in daemons:
            daemon.wait_until_serving()

    def _wait_until_up(self, hosts: list[str]) -> None:
        daemons = [self._daemon(host, role) for host in hosts for role in roles_of(host)]
        command = self.argv(hosts[0], ["sojourn", "hosts", "--json"], as_owner=False)
        seconds = processes.GUEST_SECONDS if self._layout.has_guests else processes.TIMEOUT_SECONDS

        def all_up() -> bool:
            for daemon in daemons:
                daemon.require_alive()
            listing = processes.capture(command, "list the hosts", seconds=seconds)
            if listing.returncode not in (0, SojournError("", ErrorKind.UNREACHABLE).exit_code):
                raise SojournError(f"`sojourn hosts` fails on {hosts[0]}: {processes.last_line(listing.stderr)}")
            rows = [] if listing.returncode else msgspec.json.decode(listing.stdout, type=list[HostInfo])
            # The configuration may keep a host closed, so require only that the balancer has heard from it.
            return {row.host for row in rows if row.state != HostState.UNKNOWN and row.cpus} >= set(hosts)

        processes.wait_until(all_up, f"the balancer to hear from {', '.join(hosts)}", seconds)


def _set_up_criu() -> None:
    if not (CRIU_FOLDER / "choice.json").exists():
        command = [sys.executable, "-I", "-c", "from sojourn.cli.main import main; main()", "setup"]
        if subprocess.run(command, stdin=subprocess.DEVNULL, stdout=2, check=False).returncode:
            raise SojournError("The hosts need CRIU, and `sojourn setup` could not provide it.")
