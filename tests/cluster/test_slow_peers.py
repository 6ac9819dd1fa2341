"""A slow peer delays only what needs it, and is named. How quick the rest stays is in benchmarks/.

tests/sojourn/rpc/test_zmq_transport.py tests a peer that trickles, a huge reply and a late reply, on real sockets.
"""

import json
import signal

from tests.cluster.lab import Counter, until
from tests.cluster.sharing import await_host, await_task, host_row

SHARE = "/home/user1/share"


def waits(lab, host="h1"):
    return [(wait["waiter"], wait["awaited"], wait["what"]) for wait in lab.ask(host, "sojourn", "status")["waits"]]


def all_else_works(lab, *hosts):
    for host in hosts:
        assert lab.sh(host, "sojourn", "run", "--on", host, "echo", host).stdout == f"{host}\n"
        assert len(lab.ask(host, "sojourn", "hosts")) == 3


def test_a_migrator_that_answers_late_is_named_and_its_answer_is_taken_for_no_other(lab):
    first, second = (lab.start("sh", "-c", f"echo {word}; sleep 600", on="h3") for word in ("first", "second"))
    lab.await_output(second, "second")
    lab.daemon("h3", "migrator", "stop")
    given_up = lab.begin("h2", "sojourn", "logs", first)
    asking = ("the migrator on h2", "the migrator on h3")
    until(lambda: asking in [wait[:2] for wait in waits(lab, "h2")], "h2's wait to show")
    until(lambda: ("the balancer on h1", "the migrator on h3", "a report") in waits(lab), "the balancer's to show")
    assert min(wait["seconds"] for wait in lab.ask("h1", "sojourn", "status")["waits"]) > 0
    await_task(lab, first, state="unknown")
    assert host_row(lab, "h3")["silent_seconds"] > 3
    all_else_works(lab, "h1", "h2")
    until(lambda: "in vain for the migrator on h3 to answer" in lab.log_of("h2", "migrator"), "the log to name it")
    given_up.kill()
    following = lab.begin("h2", "sojourn", "logs", second)
    lab.daemon("h3", "migrator", "cont")
    assert following.communicate(timeout=60)[0] == b"second\n"
    await_host(lab, "h3", state="up")
    until(lambda: waits(lab) == [], "nobody to be waiting")
    for job in (first, second):
        lab.sh("h1", "sojourn", "cancel", job)


def test_a_follower_that_never_reads_holds_up_nobody(lab):
    job = lab.start("sh", "-c", "seq 1000000; until [ -e flood.go ]; do sleep .1; done; echo end", on="h2")
    deaf = lab.begin("h3", "sojourn", "logs", "--follow", job)
    assert deaf.stdout.readline() == b"1\n"
    all_else_works(lab, "h2", "h3")
    lab.move(job, "h3")
    (lab.shared / "flood.go").touch()
    lab.sh("h3", "sojourn", "wait", job)
    assert deaf.poll() is None
    assert deaf.stdout.read().split() == [*(b"%d" % number for number in range(2, 1000001)), b"end"]


def test_a_share_that_hangs_holds_up_only_the_move_that_needs_it(lab):
    lab.sh("h1", "mkdir", "export", user="user1")
    for host in ("h1", "h2"):
        options = "-f --no-allow-other -o attr_timeout=0,subtype=bindfs"
        mount = f"mkdir {SHARE}; echo $$ >{SHARE}.pid; exec bindfs {options} export {SHARE}"
        lab.begin(host, "sh", "-c", mount, user="user1")
        until(lambda host=host: SHARE in lab.sh(host, "cat", "/proc/mounts").stdout, "the mount")
    script = f"exec 3>{SHARE}/out; echo set; until [ -e share.go ]; do sleep .05; done; echo kept >&3"
    job, bystander = lab.start("sh", "-c", script, user="user1"), Counter(lab)
    lab.await_output(job, "set")

    def signal_share(host, number):
        lab.sh(host, "sh", "-c", f"kill -{number:d} $(cat {SHARE}.pid)")

    for host, route in (("h1", ("h2", "h1")), ("h2", ())):
        signal_share(host, signal.SIGSTOP)
        migrate = lab.begin("h3", "migrate", "--json", job, "h2")
        helper = f"the helper for user1's files on {host}"
        until(lambda name=helper: name in [awaited.lower() for _, awaited, _ in waits(lab, "h3")], "the wait to show")
        all_else_works(lab, host)
        lab.move(bystander.job, *route)
        if host == "h1":  # until the move gives up
            assert json.loads(migrate.communicate(timeout=120)[0])["outcome"] == "rolled-back"
            assert "files on h1 to answer" in lab.log_of("h1", "migrator")
            await_task(lab, job, state="running", host="h1")
        signal_share(host, signal.SIGCONT)
        migrate.wait(120)
    if migrate.returncode:  # it ran into its deadline too
        lab.move(job, "h2")
    await_task(lab, job, state="running", host="h2")
    (lab.shared / "share.go").touch()
    lab.sh("h1", "sojourn", "wait", job)
    assert (lab.shared / "export/out").read_text() == "kept\n"
    bystander.finish()
