"""docs/running.md, command by command, on two bare QEMU guests with systemd. `make qemu` runs it.

Guests reach no network. So pip finds its packages in the shared folder, and the first host takes CRIU from a bundle.
"""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import sojourn
from sojourn.config.paths import BUNDLE_FILE
from tests.cluster.guests import HOSTS, Counter, Guests, until
from tests.cluster.lab import PROGRAMS
from tests.manual import ROOT, scripts_under

LATER = "99.0"
TRACES = (
    "find /etc /var/lib /run /usr/local/bin /sys/fs/cgroup -name '*sojourn*' -o -name migrate "
    "| grep -v testbed | sort; grep sojourn /etc/passwd /etc/group || true; "
    "nft list ruleset; ls /sys/class/net; cat /proc/sys/net/ipv4/ip_forward"
)
pytestmark = pytest.mark.timeout(3600)


@pytest.fixture
def guests():
    guests = Guests()
    try:
        guests.up(len(HOSTS), guests=["debian12", "debian13"], bare=True)
        shutil.copyfile(PROGRAMS / "counter.py", guests.shared / "counter.py").chmod(0o644)
        shutil.copyfile(BUNDLE_FILE, guests.shared / "bundle.zip")
        yield guests
    finally:
        guests.close()


def build_wheels(folder, scratch):
    """Build wheels of this Sojourn, of one with a later version number, and of all that they need."""
    pip = [sys.executable, "-m", "pip", "-q", "wheel", "--no-build-isolation", "--wheel-dir", folder]
    subprocess.run([*pip, "--constraint", ROOT / "requirements.lock", ROOT], check=True)
    later = shutil.copytree(ROOT, scratch / "later", ignore=shutil.ignore_patterns(".*", "tests"))
    version = later / "src/sojourn/__init__.py"
    version.write_text(version.read_text().replace(f'"{sojourn.__version__}"', f'"{LATER}"'))
    subprocess.run([*pip, "--no-deps", later], check=True)
    return [next(folder.glob(f"sojourn-{number}-*.whl")) for number in (sojourn.__version__, LATER)]


def test_the_manual_takes_bare_hosts_through_joining_an_upgrade_and_leaving(guests, tmp_path):
    def follow(host, heading, **variables):
        variables |= {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": guests.shared / "wheels"}
        settings = (f"{name}={value}" for name, value in variables.items())
        script = heading if "\n" in heading else scripts_under("running.md", heading)[0]
        done = guests.sh(host, "env", *settings, "sh", "-ec", script, expect=None)
        print(f"--- {host}\n{script}{done.stdout}{done.stderr}")
        assert done.returncode == 0, guests.script(host, "journalctl -u 'sojourn-*' | tail -50")
        return done.stdout

    def migrator(host, name):
        return guests.script(host, f"systemctl show --value --property={name} sojourn-migrator")

    wheel, later = build_wheels(guests.shared / "wheels", tmp_path)
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda host: follow(host, "Install", SOURCE=wheel), HOSTS))
    for host in HOSTS:
        guests.script(host, "rmdir /var/lib/sojourn")  # the testbed's
    bare = {host: guests.script(host, TRACES) for host in HOSTS}

    follow("h1", "CRIU")
    counter = Counter(guests, "member")
    first = migrator("h1", "MainPID")
    assert "sojourn join sojourn1x" in follow("h1", "The first host")
    make_token, join = scripts_under("running.md", "Other hosts")
    token = follow("h1", make_token).strip()
    for _ in range(2):
        assert "open both ways with each other host that answers (1)" in follow("h2", join, TOKEN=token)
    assert migrator("h1", "MainPID") == first
    assert guests.script("h2", "ps -o user:20= -C sojourn-monitor") == "sojourn-monitor"
    assert guests.migrate(counter.job, "h2")["outcome"] == "moved"

    guests.script("h2", "systemctl kill --kill-whom=main --signal=STOP sojourn-migrator")
    until(lambda: migrator("h2", "NRestarts,ActiveState").split() == ["1", "active"], "the watchdog")
    counter.goes_on()

    for host, other in (("h2", "h1"), ("h1", "h2")):  # each while the task is on it
        follow(host, "Upgrading", SOURCE=later)
        assert LATER in guests.script(host, "sojourn --version", user="user1")
        assert guests.migrate(counter.job, other)["outcome"] == "moved"

    follow("h2", "Leaving")
    assert guests.script("h2", TRACES) == bare["h2"]
    counter.finish()

    guests.crash("h1")
    guests.boot("h1")
    until(lambda: guests.sh("h1", "sojourn", "run", "true", expect=None).returncode == 0, "the daemons to start")
    assert "--discard" in guests.sh("h1", "sojourn", "leave", expect=3).stderr
    guests.sh("h1", "sojourn", "leave", "--discard")
    assert guests.script("h1", TRACES) == bare["h1"]
