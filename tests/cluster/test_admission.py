"""A host takes a user's task only if its accounts, its allowed groups and its PAM let that user in."""

import subprocess
from contextlib import contextmanager

import pytest

from sojourn_migrator.inspection import user_helper
from tests.cluster.conftest import _run
from tests.cluster.lab import BY_HAND, PROGRAMS, PYTHON, Counter, Lab, until

GROUPS = [f"club{number}" for number in range(300)]
RULES = f'[hosts."h[2-4]"]\nallowed_groups = ["@{GROUPS[-1]}", "user2", "visitors"]\n'
DETACH = "nohup sleep 600 </dev/null >/dev/null 2>&1 & echo $!"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """user1 is in 300 clubs, by h1's files alone. `daemon` is in none, so only h1 and h5 admit it."""
    lab = Lab().open(tmp_path_factory.mktemp("lab"), hosts=5, config=BY_HAND + RULES)
    for host in ("h1", "h2", "h3", "h4"):
        members = "user1" if host == "h1" else ""
        lines = "".join(f"{name}:*:{3000 + number}:{members}\n" for number, name in enumerate(GROUPS))
        lab.sh(host, "sh", "-c", "cat >>/etc/group", input=lines)
    for host in ("h1", "h2", "h3", "h4", "h5"):  # The tests borrow these accounts.
        lab.sh(host, "sed", "-Ei", "/^(daemon|bin|sys|sync|man|lp|news):/s|[^:]*$|/bin/sh|", "/etc/passwd")
    yield from _run(lab)


@contextmanager
def edited(lab, host, path, text):
    """The text goes before what the file has."""
    lab.sh(host, "sh", "-c", 'touch "$0"; cp -p "$0" "$0.was"; cat - "$0.was" >"$0"', path, input=text)
    try:
        yield
    finally:
        lab.sh(host, "sh", "-c", 'mv "$0.was" "$0"; test -s "$0" || rm "$0"', path)


def refusal(lab, host, user, *as_user):
    done = lab.sh("h1", *as_user, "sojourn", "run", "--on", host, "touch", "ran", user=user, expect=125)
    assert not (lab.shared / "ran").exists()
    return done.stderr


def codes(move):
    return [reason["code"] for reason in move["reasons"]]


def test_the_last_of_300_groups_admits_a_user_and_all_of_them_move_with_the_task(lab):
    look = "id -G; echo set; while ! test -e clubs.go; do sleep 0.1; done; id -G"
    job = lab.start("sh", "-c", look, on="h2", user="user1")
    lab.await_output(job, "set")
    lab.move(job, "h3", user="user1")
    (lab.shared / "clubs.go").touch()
    lab.sh("h1", "sojourn", "wait", job)
    before, _, after = lab.logs_of(job).splitlines()
    assert before == after
    assert len(after.split()) == 301


def test_a_user_in_no_allowed_group_is_told_so_until_the_host_itself_lists_them(lab):
    said = refusal(lab, "h2", "daemon")
    assert "h2 does not admit daemon: they are in none of its allowed_groups, club299, user2, visitors" in said
    assert "it knows no group visitors" in said
    assert lab.pods("h2") == []
    everywhere = lab.sh("h1", "sojourn", "run", "--hosts", "h[2-4]", "true", user="daemon", expect=125).stderr
    assert "No other host that could take the job admits them either" in everywhere
    with edited(lab, "h2", "/etc/group", "visitors:*:4000:daemon\n"):
        lab.sh("h1", "sojourn", "run", "--on", "h2", "true", user="daemon")


def test_pam_is_asked_at_every_start_arrival_adoption_and_restore(lab):
    counter, stopped = Counter(lab, user="user2"), lab.start("sleep", "600", user="user2")
    lab.sh("h1", "sojourn", "checkpoint", "--stop", stopped, user="user2")
    plain = lab.sh("h1", "sh", "-c", DETACH, user="user2").stdout.strip()
    lab.sh("h1", "migrate", "--check", counter.job, "h2", user="user2")
    rules = "account required pam_access.so\n"
    with (
        edited(lab, "h2", "/etc/pam.d/sojourn", rules),
        edited(lab, "h2", "/etc/security/access.conf", "-:user2:sojourn\n"),
    ):
        words = 'h2 does not admit user2: its PAM account check, for the service sojourn, says "Permission denied".'
        assert words in refusal(lab, "h2", "user2")
        for subject, *options in ((counter.job,), (counter.job, "--check"), (plain,)):
            move = lab.ask("h1", "migrate", subject, "h2", *options, expect=3)  # that root asks changes nothing
            assert move["reasons"] == [{"code": "not-admitted", "message": words}]
        assert words in lab.sh("h1", "sojourn", "restore", stopped, "--on", "h2", user="user2", expect=3).stderr
        assert lab.pods("h2") == []
        lab.sh("h1", "sojourn", "run", "--on", "h2", "true", user="user1")
    lab.sh("h1", "sojourn", "restore", stopped, "--on", "h2", user="user2")
    lab.sh("h1", "sojourn", "signal", "KILL", stopped)
    lab.sh("h1", "kill", plain)
    counter.finish()


def test_an_account_that_has_expired_or_is_missing(lab):
    with (
        edited(lab, "h5", "/etc/passwd", "games:x:5:60::/:/bin/sh\n"),
        edited(lab, "h5", "/etc/shadow", "games:*:19000:0:99999:7::1:\n"),
    ):
        assert "Your account has expired" in refusal(lab, "h5", "games")
    stranger = ("setpriv", "--reuid=4321", "--regid=4321", "--clear-groups")
    assert "it knows no account with the uid 4321" in refusal(lab, "h5", None, *stranger)


def test_with_no_rules_for_sojourn_those_for_ssh_count(lab):
    with (
        edited(lab, "h5", "/etc/pam.d/sshd", "account required pam_access.so\n"),
        edited(lab, "h5", "/etc/security/access.conf", "-:news:LOCAL\n"),
    ):
        assert "for the service sshd" in refusal(lab, "h5", "news")


def test_the_balancer_finds_the_one_host_that_admits_a_user(lab):
    """Each of these users is new to it, and three hosts that turn them away come before h5."""
    lab.sh("h1", "sojourn", "run", "--hosts", "h[2-5]", "-n", "2", "true", user="bin")
    assert {task["host"] for task in lab.ask("h1", "sojourn", "ps", "--all") if task["user"] == "bin"} == {"h5"}
    lab.sh("h2", "sojourn", "run", "true", user="sync")  # typed on a host that turns it away

    job = lab.start("sleep", "600", user="sys")
    assert lab.ask("h1", "migrate", job, user="sys")["destination"] == "h5"
    plain = lab.sh("h1", "sh", "-c", DETACH, user="man").stdout.strip()
    adopted = lab.ask("h1", "migrate", plain, user="man")
    assert adopted["destination"] == "h5"

    drained = lab.start("sleep", "600", user="lp")
    lab.sh("h1", "sojourn", "drain", "h1")
    lab.sh("h1", "sojourn", "undrain", "h1")
    *refused, last = [move for move in lab.ask("h1", "sojourn", "moves") if move["task"] == f"{drained}.0"]
    assert (last["destination"], last["outcome"], last["mode"]) == ("h5", "moved", "stop")
    assert all(codes(move) == ["not-admitted"] for move in refused)
    for one in (job, adopted["task"], drained):
        lab.sh("h1", "sojourn", "signal", "KILL", one)


SILENT_DIRECTORY = """if True:
    import os, socket, sys
    os.makedirs("/var/lib/sss/pipes", exist_ok=True)
    server = socket.create_server("/var/lib/sss/pipes/nss", family=socket.AF_UNIX, backlog=1024)
    print("set", flush=True), sys.stdin.read()
"""
STRANGERS = """if True:
    import os, socket
    connections = []
    for uid in range(5000, 5100):
        os.seteuid(uid), connections.append(socket.socket(socket.AF_UNIX))
        connections[-1].connect("/run/sojourn/migrator.sock"), os.seteuid(0)
"""


def test_a_directory_server_that_hangs_holds_up_only_those_that_it_is_asked_about(lab):
    """sssd's own client library asks a server that never answers."""
    (deb,) = (PROGRAMS.parents[2] / ".venv/debs").glob("libnss-sss_*.deb")
    unpack = "dpkg --fsys-tarfile /dev/stdin | tar -x --keep-directory-symlink -C /"
    lab.sh("h3", "sh", "-c", unpack, input=deb.read_bytes(), text=False)
    resident, guest = Counter(lab, on="h3"), lab.start("sleep", "600", user="user2")
    obstacles = lambda: {one["host"]: one["obstacle"] for one in lab.ask("h1", "sojourn", "why", guest)["candidates"]}  # noqa: E731
    server = lab.begin("h3", PYTHON, "-c", SILENT_DIRECTORY, stdin=subprocess.PIPE)
    assert server.stdout.readline() == b"set\n"
    with edited(lab, "h3", "/etc/nsswitch.conf", ""):
        lab.sh("h3", "sh", "-c", "printf 'passwd: sss files\\ngroup: sss files\\n' >/etc/nsswitch.conf")
        start = lab.begin("h1", "sojourn", "run", "--on", "h3", "true", user="user1", text=True)
        move = lab.begin("h1", "migrate", guest, "h3", user="user2", text=True)
        lab.sh("h3", PYTHON, "-c", STRANGERS)  # more than the migrator has threads
        lab.sh("h1", "sojourn", "run", "--on", "h3", "true")
        lab.move(resident.job, "h1")
        for command, user, status in ((start, "user1", 125), (move, "user2", 3)):
            words = f"h3 cannot tell whether it admits {user}: its directory server, or a PAM module, gave no answer"
            assert words in command.communicate(timeout=60)[1]
            assert command.returncode == status
        until(lambda: "refused" in (obstacles().get("h3") or ""), "the balancer to keep it off h3")
        helpers = lambda: set(lab.sh("h3", "pgrep", "-f", user_helper.__name__).stdout.split())  # noqa: E731
        earlier = helpers()
        until(lambda: len(helpers() & earlier) == 1, "all user helpers but the fork server to end")
        server.communicate()
    until(lambda: "refused" not in (obstacles().get("h3") or ""), "the balancer to ask h3 again")
    lab.move(guest, "h3")
    lab.sh("h1", "sojourn", "signal", "KILL", guest)
    resident.finish()
