"""docs/running.md, command by command, on h1 with Debian 12 and h2 with Debian 13. `make qemu` runs it."""

import pytest

from tests.cluster.bare_guests import BareGuests
from tests.cluster.guests import HOSTS, Counter, until
from tests.cluster.lab import PROGRAMS
from tests.manual import scripts_under

LATER = "99.0"
DELAY = (
    "busctl get-property org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager "
    "InhibitDelayMaxUSec"
)
TRACES = (
    "find /etc /var/lib /run /usr/local/bin /sys/fs/cgroup -name '*sojourn*' -o -name migrate "
    "| grep -v testbed | sort; grep sojourn /etc/passwd /etc/group || true; "
    f"nft list tables; ip rule; ls /sys/class/net; cat /proc/sys/net/ipv4/ip_forward; {DELAY}"
)
pytestmark = pytest.mark.timeout(3600)


@pytest.fixture
def guests():
    guests = BareGuests()
    try:
        guests.boot_and_install(["debian12", "debian13"])
        yield guests
    finally:
        guests.close()


def exchange_task_with_unshared_home(guests, home, other):
    """Move a task away from its home and back, while it appends to a file that only its home has."""
    script = f"cd; sojourn run --detach --pin --on {home} -- python3 {guests.shared}/counter.py count-{home} 8"
    job = guests.script(home, script, user="user1")
    for host in (other, home) if home == "h1" else (other, home, "h1"):  # h2 is to leave, so it must store no output.
        assert guests.migrate(job, host)["outcome"] == "moved"
        before = guests.logs_of(job)
        until(lambda before=before: guests.logs_of(job) != before, "it to go on")
    guests.script(home, f"touch ~/count-{home}.stop", user="user1")
    guests.sh(home, "sojourn", "wait", job, expect=7)
    numbers = guests.script(home, f"cat ~/count-{home}", user="user1").split()
    assert numbers == [str(number) for number in range(len(numbers))]
    assert guests.logs_of(job).split() == [*numbers, "ballast", "intact"]
    guests.script(other, f"test ! -e ~/count-{home}", user="user1")


def exchange_clock_reader(guests):
    """Linux 6.12 has getrandom in its vDSO, which the program's glibc uses there, and Linux 6.1 has not."""
    job = guests.start(guests.compile(PROGRAMS / "clock_reader.c"), "clocks.stop", on="h2", options=("--pin",))
    until(lambda: guests.logs_of(job), "it to read the clocks")
    for host, mode in (("h1", "stop"), ("h2", "pre-copy"), ("h1", "pre-copy")):
        guests.sh("h1", "migrate", "--mode", mode, job, host)
    (guests.shared / "clocks.stop").touch()
    guests.sh("h1", "sojourn", "wait", job, expect=None)
    assert guests.logs_of(job) == "reading\nright\n"


def test_the_manual_takes_bare_hosts_through_joining_an_upgrade_and_leaving(guests):
    def migrator(host, name):
        return guests.script(host, f"systemctl show --value --property={name} sojourn-migrator")

    follow, later = guests.follow, guests.build_wheel(LATER)
    assert [guests.script(host, "cut -d. -f1 /etc/debian_version") for host in HOSTS] == ["12", "13"]
    for host in HOSTS:
        guests.script(host, "rmdir /var/lib/sojourn")  # the testbed's
    bare = {host: guests.script(host, TRACES) for host in HOSTS}

    follow("h1", "CRIU")
    counter = Counter(guests, "member", options=("--pin",))
    first = migrator("h1", "MainPID")
    assert "sojourn join sojourn1x" in follow("h1", "The first host")
    make_token, join = scripts_under("running.md", "Other hosts")
    token = follow("h1", make_token).strip()
    for _ in range(2):
        assert "open both ways with each other host that answers (1)" in follow("h2", join, TOKEN=token)
    assert migrator("h1", "MainPID") == first
    assert guests.script("h2", "ps -o user:20= -C sojourn-monitor") == "sojourn-monitor"
    assert guests.migrate(counter.job, "h2")["outcome"] == "moved"
    assert [guests.script(host, DELAY) for host in HOSTS] == ["t 300000000"] * 2
    for home, other in (HOSTS, reversed(HOSTS)):
        exchange_task_with_unshared_home(guests, home, other)
    exchange_clock_reader(guests)

    guests.script("h2", "systemctl kill --kill-whom=main --signal=STOP sojourn-migrator")
    until(lambda: migrator("h2", "NRestarts,ActiveState").split() == ["1", "active"], "the watchdog")
    counter.goes_on()

    for host, other in (("h2", "h1"), ("h1", "h2")):  # each while the task is on it
        follow(host, "Upgrading", SOURCE=later)
        assert LATER in guests.script(host, "sojourn --version", user="user1")
        assert guests.migrate(counter.job, other)["outcome"] == "moved"

    guests.migrate(counter.job, "h1")
    counter.finish()
    counter = Counter(guests, "leaving", on="h2")  # This one is not pinned, so `leave` can move it.
    follow("h2", "Leaving")
    assert guests.script("h2", TRACES) == bare["h2"]
    counter.finish()

    guests.crash("h1")
    guests.boot("h1")
    until(lambda: guests.sh("h1", "sojourn", "run", "true", expect=None).returncode == 0, "the daemons to start")
    assert "--discard" in guests.sh("h1", "sojourn", "leave", expect=3).stderr
    guests.sh("h1", "sojourn", "leave", "--discard")
    assert guests.script("h1", TRACES) == bare["h1"]
