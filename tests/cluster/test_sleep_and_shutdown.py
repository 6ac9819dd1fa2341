"""Sleep and shutdown, as a real systemd-logind announces them."""

import json
import shutil
import subprocess
import sys

import pytest

from sojourn_migrator.admin.power_settings import PRE_DOWN_FILE
from tests.cluster.faults.host import Host
from tests.cluster.faults.pausing import paused_at
from tests.cluster.lab import Counter, until
from tests.cluster.sharing import Limpet, await_host, host_row

HOSTS = ("h1", "h2", "h3")
BUS = """<busconfig><type>system</type><listen>unix:path=/run/dbus/system_bus_socket</listen>
<policy context="default"><allow user="*"/><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/>
</policy></busconfig>"""
PREPARE = """mkdir -p /run/dbus /run/systemd/logind.conf.d; cat >/run/dbus/bus.conf
printf '[Login]\\nInhibitDelayMaxSec=%s\\nNAutoVTs=0\\nReserveVT=0\\n' $0 >/run/systemd/logind.conf.d/delay.conf"""
# Only logind is told that the machine can sleep.
LOGIND = "mount -t tmpfs power /sys/power && echo mem >/sys/power/state && exec /lib/systemd/systemd-logind"
INSTALL_SETTINGS = """
from sojourn_migrator.admin import installed_files, power_settings
power_settings.install(installed_files.HostInventory())
"""
# A read-only /sys tells NetworkManager not to wait for udev, which a testbed's host lacks.
NETWORK_MANAGER = """
printf '[main]\\ndns=none\\nno-auto-default=*\\n' >/etc/NetworkManager/NetworkManager.conf
mount -o remount,bind,ro /sys
/usr/lib/NetworkManager/nm-dispatcher --persist &
exec NetworkManager --no-daemon
"""
CONNECT = """
nmcli connection add type ethernet ifname eth0 con-name lab ip4 10.77.0.2/24 ipv6.method disabled
nmcli connection up lab
"""
MANAGER = ("org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager")


class Workstation:
    def __init__(self, lab, host, delay_seconds=60):
        self._lab, self._host = lab, host
        lab.sh(host, "sh", "-c", PREPARE, str(delay_seconds), input=BUS)
        bus = lab.begin(host, "dbus-daemon", "--config-file=/run/dbus/bus.conf", "--print-address")
        assert bus.stdout.readline(), bus.stderr.read()
        self._systemd = lab.begin(host, sys.executable, "service_manager.py", stdin=subprocess.PIPE, bufsize=0)
        assert self._systemd.stdout.readline() == b"ready\n", self._systemd.stderr.read()
        lab.begin(host, "unshare", "--mount", "sh", "-c", LOGIND, stderr=None)

    def _call(self, *words, **options):
        return self._lab.sh(self._host, "busctl", "--json=short", "call", *MANAGER, *words, **options).stdout

    def locks(self):
        answer = self._call("ListInhibitors", expect=None)
        return {(what, mode) for what, _, _, mode, *_ in json.loads(answer)["data"][0]} if answer else set()

    def await_locks(self, *more):
        until(lambda: self.locks() == {("shutdown:sleep", "delay"), *more}, f"{self._host} to have its locks")

    def order(self, method, user=None):
        self._call(method, "b", "false", user=user)

    def get(self, name):
        return json.loads(self._lab.sh(self._host, "busctl", "--json=short", "get-property", *MANAGER, name).stdout)[
            "data"
        ]

    def log_in(self, user, desktop):
        """Return the process that holds the session, and the session's path."""
        login = self._lab.begin(self._host, sys.executable, "graphical_login.py", user, desktop, stdin=subprocess.PIPE)
        path = login.stdout.readline().decode().strip()
        assert path, login.stderr.read()
        return login, path

    def await_unit(self, unit):
        assert self._systemd.stdout.readline().decode() == f"{unit}\n"

    def wake(self):
        self._systemd.stdin.write(b"suspend.target\n")


@pytest.fixture
def stations(fresh):
    installed = all(map(shutil.which, ("/lib/systemd/systemd-logind", "dbus-daemon")))
    for host in () if installed else HOSTS:
        fresh.unpack_debs(host)
    return {host: Workstation(fresh, host) for host in HOSTS}


def test_tasks_keep_a_host_awake_leave_before_it_sleeps_and_outlast_a_reboot_of_the_whole_lab(fresh, stations):
    lab, h2 = fresh, stations["h2"]
    h2.await_locks()
    assert "waits up to 60" in lab.sh("h2", "sojourn", "doctor", expect=None).stdout
    guest, limpet = Counter(lab, on="h2"), Limpet(lab).goes_on()
    for action in ("kill", "start"):
        lab.daemon("h2", "migrator", action)
    h2.await_locks(("idle", "block"))
    assert lab.show(guest.job)["history"] == []

    h2.order("Suspend")
    h2.await_unit("suspend.target")
    assert [pod.name[:4] for pod in lab.pods("h2") if pod.populated()] == [limpet.job]
    assert host_row(lab, "h2")["state"] == "draining"
    guest.goes_on()
    h2.wake()
    await_host(lab, "h2", state="up")
    limpet.goes_on().finish()
    h2.await_locks()

    guests = [guest, Counter(lab, on="h2"), Counter(lab, on="h3")]
    stations["h3"].await_locks(("idle", "block"))
    stations["h1"].order("Reboot")
    stations["h1"].await_unit("reboot.target")
    lab.crash("h1")  # with the balancer
    for host in HOSTS[1:]:
        stations[host].order("Reboot")
    for host in HOSTS[1:]:
        stations[host].await_unit("reboot.target")
        lab.crash(host)
    for host in HOSTS:
        lab.boot(host)
    for one in guests:
        one.finish()


def test_network_manager_stays_connected_until_the_tasks_have_left(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, hosts=2)
    lab.unpack_debs("h2")
    station = Workstation(lab, "h2")
    station.await_locks()
    assert f"which adds {PRE_DOWN_FILE}" in lab.sh("h2", "sojourn", "doctor", expect=None).stdout
    lab.sh("h2", sys.executable, "-c", INSTALL_SETTINGS)
    lab.begin("h2", "unshare", "--mount", "sh", "-c", NETWORK_MANAGER, stdout=None, stderr=None)
    until(lambda: not lab.sh("h2", "nmcli", "general", expect=None).returncode, "NetworkManager to run")
    lab.sh("h2", "sh", "-ec", CONNECT)
    await_host(lab, "h2", state="up")
    guest = Counter(lab, on="h2")
    station.await_locks(("idle", "block"), ("sleep", "delay"))

    # A sleep spares virtual links such as this one. Ending its connection takes it down by the same steps.
    with paused_at("prepared", {"source": Host(lab, "h2", disk_mib=None)}, guest.job, lambda: station.order("Suspend")):
        lab.sh("h2", "nmcli", "--wait", "0", "connection", "down", "lab")
        until(lambda: "deactivating" in lab.sh("h2", "nmcli", "device").stdout, "NetworkManager to begin")
    station.await_unit("suspend.target")
    until(lambda: "10.77.0.2" not in lab.sh("h2", "ip", "address").stdout, "NetworkManager to disconnect")
    task = lab.show(guest.job)
    assert (task["host"], task["moves"], task["restores"]) == ("h1", 1, 0)
    guest.finish()
