"""From bare hosts to a cluster, and back. These have no systemd; real_cluster.py has the same under it."""

import shutil

import pytest

from sojourn.config.paths import BUNDLE_FILE
from sojourn_testbed.base.layout import roles_of
from tests.cluster.lab import BY_HAND, Counter, until
from tests.cluster.sharing import await_host

MIGRATOR = "/var/lib/sojourn/migrator"
TRACES = (
    "find /etc/sojourn /var/lib/sojourn /run/sojourn /usr/local/bin -mindepth 1; cat /etc/sojourn/*; "
    "grep sojourn /etc/passwd /etc/group; nft list ruleset; ls /sys/class/net; cat /proc/sys/net/ipv4/ip_forward"
)


def start_as_told(lab, host, said):
    assert "This host has no systemd" in said
    for role in roles_of(host):
        assert f"/sojourn-{role}\n" in said
        lab.daemon(host, role, "start")
    until(lambda: host in hosts_up(lab), f"{host} to be up")


def hosts_up(lab):
    return [row["host"] for row in lab.ask("h1", "sojourn", "hosts") if row["state"] == "up" and row["cpus"]]


def token(lab, *options, on="h1"):
    return lab.ask(on, "sojourn", "token", *options)["token"]


def refusal(lab, host, *command, **options):
    return lab.sh(host, "sojourn", *command, expect=3, **options).stderr


def rename(lab, host, name):
    lab.sh(host, "sed", "-i", f's/^name = .*/name = "{name}"/', "/etc/sojourn/sojourn.toml")


@pytest.mark.timeout(600)
def test_bare_hosts_become_a_cluster_and_leave_it_again(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, config=BY_HAND, bare=True)
    shutil.copyfile(BUNDLE_FILE, lab.shared / "bundle.zip")
    bare = lab.sh("h3", "sh", "-c", TRACES).stdout
    assert "needs root" in lab.sh("h1", "sojourn", "init", user="user1", expect=1).stderr
    lab.sh("h1", "tee", "-a", "/etc/sojourn/sojourn.toml", input='[network]\nrange = "10.99.0.0/24"\n')
    start_as_told(lab, "h1", lab.sh("h1", "sojourn", "init", "--bundle", "bundle.zip").stdout)
    counter = Counter(lab)  # one host alone is a cluster
    first = lab.sh("h1", "sojourn", "init").stdout.partition("sojourn join ")[2].split()[0]
    brief = token(lab, "--valid", "1s")
    assert "root" in refusal(lab, "h1", "token", user="user1")

    start_as_told(lab, "h2", lab.sh("h2", "sojourn", "join", first).stdout)
    assert "ok      ports" in lab.sh("h2", "sojourn", "join", first).stdout
    assert "expired" in refusal(lab, "h3", "join", brief)
    assert lab.ask("h2", "sojourn", "token", "--revoke") == {"revoked": 1}
    assert "withdrawn" in refusal(lab, "h3", "join", first)
    second = token(lab, on="h2")
    rename(lab, "h3", "h2")
    assert "has a h2 already" in refusal(lab, "h3", "join", second)
    key = lab.sh("h2", "cat", f"{MIGRATOR}/key").stdout
    lab.sh("h3", "sh", "-c", f"mkdir {MIGRATOR}; cat >{MIGRATOR}/key", input=key)
    assert "this is a copy of it" in refusal(lab, "h3", "join", second)
    lab.sh("h3", "rm", "-r", MIGRATOR)
    rename(lab, "h3", "h3")
    assert lab.sh("h3", "sh", "-c", TRACES).stdout == bare
    start_as_told(lab, "h3", lab.sh("h3", "sojourn", "join", input=f"{second}\n").stdout)

    # Hosts that have joined know each other without the balancer, and it knows them without its store.
    lab.daemon("h1", "balancer", "kill")
    assert [move["outcome"] for move in lab.move(counter.job, "h2", "h3")] == ["moved", "moved"]
    lab.sh("h1", "sh", "-c", "rm /var/lib/sojourn/balancer/registry.sqlite*")
    lab.daemon("h1", "balancer", "start")
    until(lambda: hosts_up(lab) == ["h1", "h2", "h3"], "all to be up")

    wall = "table ip wall { chain in { type filter hook input priority 0; iif eth0 tcp dport 7424 drop; }; }"
    lab.sh("h2", "nft", wall)
    assert "TCP port 7424 of this host cannot be reached" in lab.sh("h2", "sojourn", "doctor", expect=1).stdout
    lab.sh("h2", "nft", "delete table ip wall")

    lab.crash("h2")
    await_host(lab, "h2", state="unknown")
    lab.sh("h1", "sojourn", "forget", "h2")
    lab.boot("h2")
    third = token(lab)
    assert "had been forgotten, so it gets new keys" in lab.sh("h2", "sojourn", "join", third).stdout
    assert "`sojourn forget h2`" in lab.sh("h2", "sojourn", "leave", "--force", "--discard").stdout
    lab.sh("h1", "sojourn", "forget", "h2")  # again, before it has come back under those keys
    start_as_told(lab, "h2", lab.sh("h2", "sojourn", "join", third).stdout)

    assert "other hosts need it" in refusal(lab, "h1", "leave")
    forward = lab.begin("h3", "sojourn", "forward", counter.job, "8000")
    assert forward.stdout.readline()
    assert "`sojourn forward`" in refusal(lab, "h3", "leave")
    assert (lab.show(counter.job)["host"], "h3" in hosts_up(lab)) == ("h3", True)
    forward.terminate()
    until(lambda: "sjp-" not in lab.sh("h3", "ls", "/sys/class/net").stdout, "the forward to end")
    rename(lab, "h3", "h2")
    assert "has the keys of h3" in refusal(lab, "h3", "leave")
    rename(lab, "h3", "h3")

    lab.daemon("h3", "monitor", "stop")  # so that it is still being waited for when `leave` is interrupted
    leave = lab.begin("h3", "sojourn", "leave")
    until(lambda: "let-go" in lab.sh("h3", "cat", "/var/lib/sojourn/installed.json").stdout, "h3 to be let go")
    leave.terminate()
    leave.wait()
    lab.daemon("h3", "monitor", "cont")
    assert "was interrupted" in refusal(lab, "h3", "join")
    assert "forget" not in lab.sh("h3", "sojourn", "leave").stdout
    assert lab.sh("h3", "sh", "-c", TRACES).stdout == bare
    assert "in no cluster" in lab.sh("h3", "sojourn", "leave").stdout
    assert [row["host"] for row in lab.ask("h1", "sojourn", "hosts")] == ["h1", "h2"]
    counter.finish()
