"""Hosts that reboot, are forgotten or come back at another address."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from ipaddress import IPv4Address

import pytest

from sojourn_migrator.network.interface_names import mac_of
from tests.cluster.faults.host import Host
from tests.cluster.faults.pausing import paused_at
from tests.cluster.handover import leave_in_doubt
from tests.cluster.lab import Counter, until
from tests.cluster.sharing import await_host, await_task

RESTART = ("--restart",)


def states(lab):
    return {row["host"]: row["state"] for row in lab.ask("h1", "sojourn", "hosts")}


def renumber(lab, host, address):
    script = f"ip address flush dev eth0; ip address add {address}/24 dev eth0; ip route add default via 10.77.0.254"
    lab.sh(host, "sh", "-ec", script)
    for other in {"h1", "h2", "h3"} - {host}:
        look = ("grep", "-qsF", address, "/var/lib/sojourn/roster.json")
        until(lambda other=other, look=look: lab.sh(other, *look, expect=None).returncode == 0, f"{other} to learn it")
    until(lambda: set(states(lab).values()) == {"up"}, "all to be up")


def rejoin(lab, host):
    """Give a forgotten host new keys, as the manual says for members that are listed by hand."""
    roles = ("migrator", "monitor")
    for role in roles:
        lab.daemon(host, role, "kill")
    lab.sh(host, "sh", "-c", "rm /var/lib/sojourn/*/key")
    user = lab.sh(host, "stat", "-c%U", "/var/lib/sojourn/monitor").stdout.strip()
    keys = {(host, role): lab.new_key(host, role, user if role == "monitor" else None) for role in roles}
    lab.amend_members(
        lambda listed: [one | {"key": keys.get((one["host"], one["role"]), one["key"])} for one in listed]
    )
    for role in roles:
        lab.daemon(host, role, "start")
    until(lambda: states(lab).get(host) == "up", f"{host} to join again")


def learnt_place(lab, host, pod_address):
    """Where the host's tunnel sends the pod's frames, unless it sends them everywhere."""
    mac, entries = mac_of(IPv4Address(pod_address)).hex(":"), json.loads(lab.sh(host, "bridge", "-j", "fdb").stdout)
    return next((entry["dst"] for entry in entries if entry["mac"] == mac and "dst" in entry), None)


def test_after_a_reboot_each_task_is_accounted_for(fresh):
    saved, unsaved = Counter(fresh, on="h2", options=RESTART), Counter(fresh, on="h2", options=RESTART)
    plain = Counter(fresh, on="h2")
    fresh.sh("h1", "sojourn", "checkpoint", saved.job)
    saved.goes_on()
    fresh.crash("h2")
    await_task(fresh, saved.job, state="unknown")
    assert saved.stands_still()
    fresh.sh("h1", "sojourn", "suspend", unsaved.job, expect=5)
    assert unsaved.stands_still()
    fresh.boot("h2")
    await_task(fresh, plain.job, state="lost")
    await_task(fresh, unsaved.job, state="suspended")  # the signal was kept for its next copy
    fresh.sh("h1", "sojourn", "resume", unsaved.job)
    for counter, kind in ((saved, "restored"), (unsaved, "restarted")):
        counter.finish()
        assert (counter.restarts(), kind in [event["kind"] for event in fresh.show(counter.job)["events"]]) == (1, True)
    assert plain.restarts() == 0
    assert fresh.sh("h1", "sojourn", "run", "--on", "h2", "echo", "back").stdout == "back\n"


def test_a_forgotten_host_ends_its_pods_before_it_joins_again(fresh):
    restarted, plain = Counter(fresh, on="h2", options=RESTART), Counter(fresh, on="h2")
    assert "root" in fresh.sh("h1", "sojourn", "forget", "h2", user="user1", expect=3).stderr
    assert "drain h2" in fresh.sh("h1", "sojourn", "forget", "h2", expect=3).stderr
    fresh.sh("h1", "sojourn", "checkpoint", restarted.job)
    fresh.cgroup("h2", "load").write("cgroup.freeze", 1)  # so that the record shows the new copy alone
    fresh.cut("h2")
    said = fresh.sh("h1", "sojourn", "forget", "h2").stdout
    assert f"{restarted.job}.0 goes on elsewhere." in said
    assert f"{plain.job}.0 is lost." in said
    restarted.goes_on()
    assert states(fresh) == {"h1": "up", "h3": "up"}

    fresh.heal("h2")
    until(lambda: "h2 has ended its pods" in fresh.log_of("h1", "balancer"), "the balancer to dismiss h2")
    assert fresh.pods("h2") == []
    fresh.cgroup("h2", "load").write("cgroup.freeze", 0)
    assert states(fresh) == {"h1": "up", "h3": "up"}
    assert "h2" in fresh.sh("h3", "migrate", restarted.job, "h2", expect=None).stderr

    rejoin(fresh, "h2")
    until(lambda: fresh.sh("h1", "migrate", restarted.job, "h2", expect=None).returncode == 0, "every host to know")

    fresh.amend_members(lambda listed: [one for one in listed if one["host"] != "h2"], hosts=("h1",))
    await_task(fresh, restarted.job, state="unknown")  # nobody has said that it is gone again
    assert fresh.show(restarted.job)["host"] == "h2"
    restarted.finish(via="h2")
    assert fresh.show(plain.job)["state"] == "lost"


def test_a_task_that_left_the_forgotten_host_unreported_is_not_started_again(fresh):
    counter, balancer_host = Counter(fresh, on="h2", options=RESTART), Host(fresh, "h1")
    for host in ("h2", "h3"):
        balancer_host.deafen(Host(fresh, host))
    fresh.sh("h2", "migrate", f"{counter.job}.0", "h3")
    fresh.crash("h2")
    said = fresh.sh("h1", "sojourn", "forget", "h2", expect=5).stdout
    assert f"{counter.job}.0 may be on h3, which must answer first" in said
    assert fresh.pods("h1") == []
    balancer_host.hear()
    await_task(fresh, counter.job, state="running", host="h3")
    counter.finish()


def test_a_move_that_the_balancer_could_lose_track_of_is_refused(fresh):
    restarting, plain, stays = (
        Counter(fresh, on="h2", options=RESTART),
        Counter(fresh, on="h2"),
        Counter(fresh, on="h2"),
    )
    fresh.daemon("h1", "balancer", "kill")
    fresh.daemon("h3", "migrator", "kill")
    fresh.daemon("h3", "migrator", "start")  # It still knows when its host last heard from the balancer.
    until(lambda: fresh.sh("h2", "migrate", plain.job, "h3", expect=None).returncode == 0, "h3 to take a task")
    fresh.sh("h2", "migrate", plain.job, "h2")
    fresh.crash("h3")
    fresh.boot("h3")
    until(lambda: fresh.sh("h2", "migrate", "--check", stays.job, "h3", expect=None).returncode == 3, "h3 to answer")
    for counter in (restarting, stays):
        refused = fresh.ask("h2", "migrate", counter.job, "h3", expect=3)
        assert [reason["code"] for reason in refused["reasons"]] == ["unreported"]
    fresh.daemon("h1", "balancer", "start")
    until(lambda: fresh.sh("h1", "sojourn", "status", expect=None).returncode == 0, "the balancer")
    await_host(fresh, "h3", state="up")
    fresh.move(restarting.job, "h3")
    for counter in (restarting, plain, stays):
        counter.finish()


def test_a_copy_in_doubt_becomes_a_checkpoint_when_its_destination_is_forgotten(fresh):
    counter = Counter(fresh, ballast_mib=24, on="h3")
    leave_in_doubt(fresh, counter, "h3", "h2")
    fresh.crash("h2")
    await_host(fresh, "h2", state="unknown")
    assert "becomes a checkpoint on h3, which may be stale" in fresh.sh("h1", "sojourn", "forget", "h2").stdout
    await_task(fresh, counter.job, state="checkpointed")
    assert "stale" in [reason["code"] for reason in fresh.show(counter.job)["reasons"]]
    assert counter.stands_still()
    assert fresh.pods("h3") == []
    fresh.sh("h1", "sojourn", "restore", counter.job, "--on", "h1", user="user1")
    counter.finish()


def test_a_doubt_that_is_reported_only_after_its_destination_has_joined_again_is_settled(fresh):
    counter, balancer_host, source = Counter(fresh, on="h3"), Host(fresh, "h1"), Host(fresh, "h3")
    balancer_host.deafen(source)
    with ThreadPoolExecutor() as threads:
        begin = partial(threads.submit, fresh.sh, "h3", "migrate", f"{counter.job}.0", "h2", expect=5)
        with paused_at("handed-over", {"source": source}, None, begin) as migrate:
            fresh.cut("h2")
        fresh.sh("h1", "sojourn", "forget", "h2")
        fresh.cut("h3")  # Otherwise h2 could still answer it, before h2 learns that it is forgotten.
        fresh.heal("h2")
        until(lambda: "h2 has ended its pods" in fresh.log_of("h1", "balancer"), "the balancer to dismiss h2")
        migrate.result()
    rejoin(fresh, "h2")
    balancer_host.hear()
    fresh.heal("h3")
    await_task(fresh, counter.job, state="checkpointed")
    assert "stale" in [reason["code"] for reason in fresh.show(counter.job)["reasons"]]
    fresh.sh("h1", "sojourn", "restore", counter.job, "--on", "h2", user="user1")
    counter.finish()


@pytest.mark.parametrize("doubt_reported", [False, True])
def test_a_plain_process_in_doubt_is_left_stopped_when_its_destination_is_forgotten(fresh, doubt_reported):
    """The administrator may run `forget` before or after the source has reported the doubt to the balancer."""
    script = "nohup python3 counter.py plain 0 >/dev/null 2>&1 </dev/null & echo $!"
    pid, record = fresh.sh("h3", "sh", "-c", script, user="user1").stdout.strip(), fresh.shared / "plain"
    until(record.exists, "it to begin")
    with ThreadPoolExecutor() as threads:
        begin = partial(threads.submit, fresh.sh, "h3", "migrate", pid, "h2", expect=None)
        with paused_at("handed-over", {"source": Host(fresh, "h3")}, None, begin) as migrate:
            before = record.read_text()
            fresh.crash("h2")
            if not doubt_reported:
                fresh.sh("h1", "sojourn", "forget", "h2")
        if doubt_reported:
            await_host(fresh, "h2", state="unknown")
            until(lambda: [task["state"] for task in fresh.ask("h1", "sojourn", "ps")] == ["unknown"], "the doubt")
            fresh.sh("h1", "sojourn", "forget", "h2")
    assert migrate.result().returncode != 0
    until(lambda: fresh.leftovers("h3") == [], "h3 to let it go")
    assert fresh.sh("h3", "ps", "-ostate=", pid).stdout == "T\n"
    assert record.read_text() == before
    fresh.sh("h3", "kill", "-CONT", pid)
    numbers = until(lambda: (text := record.read_text()) != before and text.split(), "it to go on")
    assert numbers == [str(number) for number in range(len(numbers))]


def test_a_host_and_the_balancer_keep_their_identity_at_new_addresses(fresh):
    server = fresh.start("python3", "stream.py", "serve", on="h2", user="user1")
    fresh.await_output(server, "serving")
    client = fresh.start("python3", "stream.py", f"{server}-0", on="h3", user="user1")
    fresh.await_output(client, "set")
    quiet = fresh.show(fresh.start("sleep", "infinity", on="h2", user="user1"))["address"]
    until(lambda: learnt_place(fresh, "h3", quiet) == "10.77.0.2", "h3 to learn where the quiet pod is")
    renumber(fresh, "h2", "10.77.0.102")
    until(lambda: learnt_place(fresh, "h3", quiet) != "10.77.0.2", "h3 to stop sending to the old address")
    renumber(fresh, "h1", "10.77.0.101")
    fresh.move(server, "h1", via="h3")
    (fresh.shared / "stop").touch()
    fresh.sh("h3", "sojourn", "wait", server, client)
    assert [fresh.logs_of(end) for end in (server, client)] == ["serving\nset\nwhole\n", "set\nwhole\nanswered\n"]
