"""What `init` and `leave` do to logind and polkit, and what a real GNOME then does on an idle host."""

import shutil
import subprocess

import pytest

from sojourn.config.paths import BUNDLE_FILE
from tests.cluster.lab import Counter, until
from tests.cluster.sharing import Limpet
from tests.cluster.test_joining import start_as_told
from tests.cluster.test_sleep_and_shutdown import MANAGER, Workstation

IDLE = ("idle", "block")
REFUSAL = "Error calling suspend action: GDBus.Error:org.freedesktop.DBus.Error.AccessDenied"
OWN_DELAY = "/run/systemd/logind.conf.d/workstation.conf"
SETTINGS = "find /etc/systemd /etc/polkit-1 /etc/NetworkManager | sort"
# The first rule stands for polkit's default for a user at the console, since a host of the testbed has no seat.
PREPARE = """set -e
id polkitd || useradd --system polkitd
mkdir -p /etc/polkit-1/rules.d /usr/lib/systemd/logind.conf.d /tmp/.X11-unix
chown polkitd /etc/polkit-1/rules.d /usr/share/polkit-1/rules.d
chmod 1777 /tmp/.X11-unix
echo 'polkit.addRule(function () { return polkit.Result.YES; });' >/etc/polkit-1/rules.d/50-console.rules
printf '[Login]\\nInhibitDelayMaxSec=30\\n' >/usr/lib/systemd/logind.conf.d/unattended-upgrades-logind-maxdelay.conf
echo 11111111111111111111111111111111 >/etc/machine-id
cd /usr/share
printf '[org.gnome.settings-daemon.plugins.power]\\nsleep-inactive-ac-timeout=1\\n' >glib-2.0/schemas/z.gschema.override
glib-compile-schemas glib-2.0/schemas
mkdir -p gnome-session/sessions
printf '[GNOME Session]\\nName=Bare\\nRequiredComponents=\\n' >gnome-session/sessions/bare.session
ldconfig
"""
# gsd-power suspends when mutter says that the machine is idle, and gnome-session that the session is active.
GNOME = """export HOME=$(mktemp -d) XDG_RUNTIME_DIR=$(mktemp -d) GSETTINGS_BACKEND=memory
export NO_AT_BRIDGE=1 GIO_USE_VFS=local XDG_SESSION_TYPE=wayland WAYLAND_DISPLAY=wayland-0
mutter --wayland --headless --no-x11 --sm-disable --virtual-monitor 320x200 &
gdbus wait --session org.gnome.Mutter.IdleMonitor
/usr/libexec/gnome-session-binary --builtin --disable-acceleration-check --session=bare --autostart=$HOME &
gdbus wait --session org.gnome.SessionManager
while read -r _; do /usr/libexec/gsd-power & read -r _; kill $!; wait $!; done
"""


@pytest.mark.timeout(600)
def test_a_desktop_stays_awake_for_tasks_but_its_user_can_suspend_it_and_leave_undoes_the_settings(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, hosts=1, bare=True)
    shutil.copyfile(BUNDLE_FILE, lab.shared / "bundle.zip")
    for folder in ("debs", "desktop-debs"):
        lab.unpack_debs("h1", folder)
    lab.sh("h1", "sh", "-c", PREPARE)
    station = Workstation(lab, "h1", delay_seconds=5)
    lab.begin("h1", "/usr/lib/polkit-1/polkitd", stdout=None, stderr=None)
    for name in (MANAGER[0], "org.freedesktop.PolicyKit1"):
        lab.sh("h1", "gdbus", "wait", "--system", name)
    station.log_in("user2", "gnome")
    before = lab.sh("h1", "sh", "-c", SETTINGS).stdout
    assert station.get("InhibitDelayMaxUSec") == 30e6

    said = lab.sh("h1", "sojourn", "init", "--bundle", "bundle.zip").stdout
    assert station.get("InhibitDelayMaxUSec") == 300e6
    assert "ok      shutdown" in said
    assert "ok      idle-sleep     /etc/polkit-1" in said
    start_as_told(lab, "h1", said)
    counter, limpet = Counter(lab), Limpet(lab, on="h1").goes_on()
    station.await_locks(IDLE)

    plasma, session = station.log_in("user1", "KDE")  # Plasma would not lock its screen under an `idle` lock.
    station.await_locks()
    lab.sh("h1", "busctl", "call", MANAGER[0], session, f"{MANAGER[0]}.Session", "SetLockedHint", "b", "true")
    station.await_locks(IDLE)
    plasma.stdin.close()

    log = lab.shared / "gnome.log"
    with log.open("w") as output:
        streams = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output, "bufsize": 0}
        gnome = lab.begin("h1", "dbus-run-session", "sh", "-c", GNOME, user="user2", **streams)
    gnome.stdin.write(b"start\n")
    until(lambda: REFUSAL in log.read_text(), f"GNOME to be refused, in {log}")
    assert not station.get("PreparingForSleep")
    counter.goes_on()

    station.order("Suspend", "user2")  # as the menu, the power key and systemctl do
    # The limpet cannot leave, and does not use up the five minutes, or even their first 40%.
    until(lambda: ("shutdown:sleep", "delay") not in station.locks(), "the drain to end")
    station.await_unit("suspend.target")
    station.wake()
    counter.goes_on()

    assert IDLE in station.locks()
    lab.daemon("h1", "migrator", "kill")
    until(lambda: IDLE not in station.locks(), "the lock to end with the migrator")
    gnome.stdin.write(b"stop\nstart\n")  # gsd-power asks only once until somebody uses the machine again.
    station.await_unit("suspend.target")
    station.wake()
    gnome.stdin.write(b"stop\n")
    lab.daemon("h1", "migrator", "start")
    limpet.goes_on().finish()
    counter.finish()

    lab.sh("h1", "sh", "-c", f"printf '[Login]\\nInhibitDelayMaxSec=20min\\n' >{OWN_DELAY}")
    lab.sh("h1", "sojourn", "join")
    assert station.get("InhibitDelayMaxUSec") == 1200e6
    lab.sh("h1", "rm", OWN_DELAY)
    lab.sh("h1", "sojourn", "join")
    assert station.get("InhibitDelayMaxUSec") == 300e6
    lab.sh("h1", "sojourn", "leave", "--discard")
    assert station.get("InhibitDelayMaxUSec") == 30e6
    assert lab.sh("h1", "sh", "-c", SETTINGS).stdout == before
