"""Tests the testbed as a user drives it: through its command, with real hosts."""

import json
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from sojourn.system.procfs import read
from sojourn_testbed.base.layout import ROOT
from sojourn_testbed.base.processes import wait_until
from sojourn_testbed.cluster import Cluster
from tests.sojourn_testbed.outside import remains

COMMAND = str(Path(sys.executable).with_name("sojourn-testbed"))
BOOT_ID = "cat /proc/sys/kernel/random/boot_id"


class Driver:
    def __init__(self) -> None:
        self.name = f"test-{secrets.token_hex(4)}"
        self.environment = os.environ | {"SOJOURN_TESTBED": self.name}

    def run(self, *arguments: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
        command = [COMMAND, *arguments]
        umask = 0o077 if arguments[0] == "up" else -1  # Some sites give root this umask.
        return subprocess.run(
            command, env=self.environment, input=stdin, capture_output=True, text=True, check=False, umask=umask
        )

    def do(self, *arguments: str) -> str:
        result = self.run(*arguments)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    def sh(self, host: str, script: str, user: str = "root") -> str:
        return self.do("exec", "--user", user, host, "--", "sh", "-c", script)

    def start(self, *arguments: str) -> subprocess.Popen[str]:
        return subprocess.Popen([COMMAND, *arguments], env=self.environment, stdout=subprocess.PIPE, text=True)

    def reaches(self, host: str, address: str, port: int = 7423) -> bool:
        code = f"import socket; socket.create_connection(({address!r}, {port}), 2)"
        return self.run("exec", host, "--", "python3", "-c", code).returncode == 0


@contextmanager
def running(*options: str) -> Iterator[Driver]:
    bed = Driver()
    try:
        bed.do("up", *options)
        yield bed
    finally:
        bed.do("down")


@pytest.fixture(scope="module")
def bed(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Driver]:
    config = tmp_path_factory.mktemp("testbed") / "sojourn.toml"
    config.write_text("[balance]\nautomatic = false\n")
    with running("--hosts", "2", "--cpus", "0.5", "--config", str(config)) as bed:
        yield bed


def test_exec_passes_streams_and_status(bed: Driver) -> None:
    result = bed.run("exec", "h2", "--", "sh", "-c", "cat; hostname >&2; exit 7", stdin="hello")
    assert (result.stdout, result.stderr, result.returncode) == ("hello", "h2\n", 7)


def test_exec_runs_as_a_user_in_the_shared_folder(bed: Driver) -> None:
    assert bed.sh("h1", "id -un; pwd", "user1").split() == ["user1", bed.do("path")]
    assert bed.sh("h1", "id", "user2") == bed.sh("h2", "id", "user2")
    assert "h2" in bed.sh("h1", "sojourn hosts", "nobody")


def test_exec_passes_signals_on(bed: Driver) -> None:
    with bed.start("exec", "h1", "--", "sh", "-c", "trap 'kill $!; exit 9' TERM; sleep 600 & echo; wait") as command:
        assert command.stdout
        command.stdout.readline()
        command.terminate()
        assert command.wait() == 9


def test_hosts_have_their_own_disks_and_share_one_folder(bed: Driver) -> None:
    private = f"/etc/{bed.name}"
    bed.sh("h1", f"touch {private}")
    bed.sh("h1", "echo seen > note", "user1")
    assert not os.path.exists(private)
    assert bed.sh("h2", f"test ! -e {private} && cat note") == "seen"
    assert Path(bed.do("path"), "note").read_text() == "seen\n"


def test_the_cap_and_the_configuration_reach_every_host(bed: Driver) -> None:
    hosts = json.loads(bed.sh("h2", "sojourn hosts --json"))
    assert [(host["host"], host["cpus"]) for host in hosts] == [("h1", 0.5), ("h2", 0.5)]
    assert bed.sh("h2", "nproc") == "1"
    assert "automatic = false" in bed.sh("h2", "cat /etc/sojourn/sojourn.toml")
    assert os.sched_getaffinity(Cluster(bed.name).daemon_pid("h2", "migrator")) >= os.sched_getaffinity(0)


def test_a_busy_owner_does_not_starve_a_task_under_the_cap(bed: Driver) -> None:
    spin = "trap 'kill $all' TERM; for _ in 1 2 3 4; do yes >/dev/null & all=\"$all $!\"; done; echo; wait"
    with bed.start("exec", "h2", "--", "sh", "-c", spin) as owner:
        assert owner.stdout
        owner.stdout.readline()
        try:
            naps = "for _ in $(seq 50); do sleep 0.003; done; echo done"
            assert bed.sh("h1", f"timeout -s KILL 90 sojourn run --on h2 -- sh -c '{naps}'", "user1") == "done"
        finally:
            owner.terminate()


def test_a_crashed_host_boots_with_its_disk_and_a_new_boot_id(bed: Driver) -> None:
    before = bed.sh("h2", f"touch /var/tmp/kept /run/lost; {BOOT_ID}")
    bed.do("crash", "h2")
    assert "has crashed" in bed.run("exec", "h2", "--", "true").stderr
    bed.do("boot", "h2")
    assert bed.sh("h2", f"test -e /var/tmp/kept && test ! -e /run/lost && {BOOT_ID}") != before
    assert bed.reaches("h1", "h2")


def test_a_cut_drops_traffic_but_keeps_the_carrier_and_outlasts_a_crash(bed: Driver) -> None:
    bed.do("cut", "h2")
    assert not bed.reaches("h1", "h2")
    assert bed.sh("h2", "cat /sys/class/net/eth0/carrier") == "1"
    bed.do("crash", "h2")
    bed.do("boot", "h2")
    assert not bed.reaches("site", "10.77.0.2")
    bed.do("heal", "h2")
    wait_until(lambda: bed.reaches("h1", "h2") and bed.reaches("site", "10.77.0.2"), "h2 to be reached")


def test_throttle_shapes_both_ways(bed: Driver) -> None:
    def shapers() -> str:
        return bed.sh("h2", "tc qdisc show dev eth0") + bed.do("exec", "site", "tc", "qdisc", "show", "dev", "h2")

    bed.do("throttle", "h2", "100mbit")
    assert shapers().count("rate 100Mbit") == 2
    assert bed.reaches("h1", "h2")
    bed.do("throttle", "h2", "off")
    bed.do("throttle", "h2", "off")
    assert "tbf" not in shapers()


@pytest.mark.parametrize("role", ["balancer", "monitor", "migrator"])
def test_a_daemon_is_stopped_killed_and_started(bed: Driver, role: str) -> None:
    first = Cluster(bed.name).daemon_pid("h1", role)
    assert (os.stat(f"/proc/{first}").st_uid == 0) == (role == "migrator")
    bed.do("daemon", "h1", role, "stop")
    assert "(stopped)" in read(f"/proc/{first}/status")
    bed.do("daemon", "h1", role, "cont")
    bed.do("daemon", "h1", role, "start")
    assert Cluster(bed.name).daemon_pid("h1", role) == first
    bed.do("daemon", "h1", role, "kill")
    assert "is not running" in bed.run("daemon", "h1", role, "stop").stderr
    bed.do("daemon", "h1", role, "start")
    assert Cluster(bed.name).daemon_pid("h1", role) != first


def test_a_second_testbed_coexists_and_leaves_nothing(bed: Driver) -> None:
    with running("--hosts", "1") as other:
        assert other.sh("h1", BOOT_ID) != bed.sh("h1", BOOT_ID)
        other.sh("h1", "sojourn run --detach -- sleep 600", "user1")
        assert other.name not in read("/proc/self/mountinfo")
    assert remains(other.name) == []
    assert bed.reaches("h1", "h2")


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("up", 1, "up already"),
        ("up --hosts 0", 2, "from 1 to 32"),
        ("up --cpus 2", 2, "from 0.1 to 1"),
        ("up --backend qemu --cpus 0.5", 2, "cannot cap"),
        ("boot h1 --processor max", 2, "qemu backend"),
        ("up --config /no/such/file", 2, "Cannot read"),
        ("exec h9 -- true", 2, "no host h9"),
        ("exec --user stranger h1 -- true", 2, "no user stranger"),
        ("exec h1", 2, "Missing the command"),
        ("exec h1 -- no-such-command", 127, "no command"),
        ("boot h1", 1, "running already"),
        ("crash site", 2, "no host site"),
        ("throttle h1 fast", 2, "not a rate"),
        ("daemon h2 balancer kill", 2, "no balancer"),
    ],
)
def test_bad_input_gets_one_plain_line(bed: Driver, arguments: str, code: int, words: str) -> None:
    result = bed.run(*arguments.split())
    assert (result.returncode, result.stderr.count("\n")) == (code, 1)
    assert words in result.stderr
    assert bed.sh("h1", "hostname") == "h1"


def test_a_wrong_key_starts_nothing(tmp_path: Path) -> None:
    bed, config = Driver(), tmp_path / "sojourn.toml"
    config.write_text("[balance]\nautomatik = false\n")
    result = bed.run("up", "--config", str(config))
    assert result.returncode == 2
    assert "Did you mean balance.automatic?" in result.stderr
    assert "is not up" in bed.run("path").stderr
    assert remains(bed.name) == []


def test_an_interrupted_up_leaves_nothing() -> None:
    bed = Driver()
    try:
        with bed.start("up", "--hosts", "4") as command:
            wait_until((ROOT / bed.name / "logs/h1-monitor.log").exists, "h1 to boot")
            command.send_signal(signal.SIGINT)
        assert (command.returncode, remains(bed.name)) == (130, [])
    finally:
        bed.do("down")
