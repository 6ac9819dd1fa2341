"""Nobody gains a right through Sojourn: no stranger, no monitor, no other host, no other user, and no task."""

import base64
import json
import os
import secrets
import subprocess
import sys

import pytest

from sojourn.system.libc import NATIVE
from sojourn_migrator.stream.tcp_connection import PORT
from tests.cluster.lab import PYTHON, Counter, until

STATE = "/var/lib/sojourn"
DAEMONS = ("h1:balancer", "h2:migrator")
NOT_TAKEN = "is not taken from this caller"


@pytest.fixture(scope="module")
def counter(lab):
    """Yield a task that must go on, as one copy and with all its output, whatever the tests try."""
    counter = Counter(lab, on="h2")
    yield counter
    assert lab.show(counter.job)["host"] == "h2"
    counter.finish()


def impostor(lab, key, places, *function_and_arguments, seconds=30):
    """Run impostor.py on h3. For each place, return the outcomes by the requests' wire names."""
    command = PYTHON, "impostor.py", key, str(seconds), ",".join(places), *map(str, function_and_arguments)
    return json.loads(lab.sh("h3", *command).stdout)


def taken(outcomes):
    return {kind for kind, outcome in outcomes.items() if NOT_TAKEN not in outcome}


def paused(lab, program, *arguments):
    """A job of user1's that has run up to its `pause()`, and the way to let it go on."""
    gate = lab.shared / secrets.token_hex(4)
    head = "import os, socket, sys, time\ndef pause():\n  print('set', flush=True)\n"
    head += f"  while not os.path.exists('{gate}'): time.sleep(0.02)\n"
    job = lab.start("python3", "-c", head + program, *arguments, user="user1")
    lab.await_output(job, "set")

    def finish():
        gate.touch()
        return lab.sh("h1", "sojourn", "logs", "--follow", job).stdout.removeprefix("set\n")

    return job, finish


# Keys


def test_an_unknown_key_gets_no_answer_on_any_port(lab):
    assert impostor(lab, "/root/stranger", DAEMONS, "ping", seconds=1) == [{"Ping": "silence"}] * 2
    for log in ("h1-balancer", "h2-migrator"):
        until(lambda log=log: "Turned away the key" in (lab.logs / f"{log}.log").read_text(), "the log to say so")
    greet = f"import socket; s = socket.create_connection(('h2', {PORT})); s.send(b'0' * 28); print(s.recv(1))"
    assert lab.sh("h3", "python3", "-c", greet).stdout == "b''\n"


def test_a_monitors_key_can_only_report_samples(lab):
    at_balancer, at_migrator = impostor(lab, f"{STATE}/monitor/key", DAEMONS, "every_kind")
    assert {"Report", "Submit", "Start", "Offer", "Read"} < at_balancer.keys()
    assert (taken(at_balancer), taken(at_migrator)) == ({"Observe"}, set())


def test_a_migrators_key_gives_no_orders(lab):
    at_balancer, at_migrator = impostor(lab, f"{STATE}/migrator/key", DAEMONS, "every_kind")
    assert "Report" in taken(at_balancer)
    assert "Offer" in taken(at_migrator)
    forbidden = {"Observe", "Start", "Release", "Order", "Displace"}
    assert forbidden < at_balancer.keys()
    assert not (taken(at_balancer) | taken(at_migrator)) & forbidden


def test_a_host_cannot_report_in_anothers_name(lab, counter):
    known, task = lab.show(counter.job), f"{counter.job}.0"
    heartbeat = "false_heartbeat", counter.job, known["uid"], known["epoch"]
    lab.daemon("h2", "migrator", "stop")  # or its next report would put things right
    try:
        (outcomes,) = impostor(lab, f"{STATE}/migrator/key", ["h1:balancer"], *heartbeat)
        (now,) = [one for one in lab.ask("h1", "sojourn", "ps", "--all") if one["task"] == task]
    finally:
        lab.daemon("h2", "migrator", "cont")
    assert outcomes["Report"].startswith("done")
    assert (now["host"], now["epoch"]) == ("h2", known["epoch"])
    assert now["state"] in ("running", "unknown")
    assert not [one for one in lab.ask("h1", "sojourn", "moves") if one["task"] == task]


def test_a_host_cannot_take_part_in_anothers_move(lab):
    """While h1's pages are on their way to h2, h3 tries to go on in h1's place."""
    mover = Counter(lab, ballast_mib=8)
    lab.throttle("h2", "1mbit")
    try:
        migrate = lab.begin("h1", "migrate", mover.job, "h2", "--mode", "pre-copy")
        arrivals = lambda: lab.sh("h2", "ls", f"{STATE}/migrator/journal/arrivals").stdout  # noqa: E731
        move = until(arrivals, "the offer to be taken")[:12]
        (outcomes,) = impostor(lab, f"{STATE}/migrator/key", ["h2:migrator"], "steps_of_move", move)
        assert migrate.poll() is None
    finally:
        lab.throttle("h2", "10gbit")
    assert outcomes["Inquire"] == "done: False"
    assert "has no record of the move" in outcomes["Go"]
    assert migrate.wait(timeout=120) == 0
    mover.finish()


def test_a_removed_key_is_shut_out_at_once(lab):
    members = "/etc/sojourn/members.toml"
    assert impostor(lab, f"{STATE}/migrator/key", DAEMONS, "ping") == [{"Ping": "done: None"}] * 2
    whole = lab.sh("h1", "cat", members).stdout
    without = "[[member]]".join(part for part in whole.split("[[member]]") if '"h3"' not in part)
    state = lambda: {host["host"]: host["state"] for host in lab.ask("h1", "sojourn", "hosts")}  # noqa: E731

    def install(text):
        for host in ("h1", "h2"):
            lab.sh(host, "sh", "-c", f"cat >{members}.new; mv {members}.new {members}", input=text)

    install(without)
    try:
        assert impostor(lab, f"{STATE}/migrator/key", DAEMONS, "ping", seconds=1) == [{"Ping": "silence"}] * 2
        lab.sh("h3", "sojourn", "run", "true", expect=125)  # on the connection that its migrator has had all along
    finally:
        install(whole)
    # The balancer may not have missed h3 yet, so its word alone does not show that h3 has connected again.
    until(lambda: lab.sh("h3", "sojourn", "moves", expect=None).returncode == 0, "h3 to reach the balancer")
    until(lambda: state().get("h3") == "up", "h3 to be back")


# Users


@pytest.mark.parametrize("host", ["h2", "h3"])
def test_no_request_reaches_another_users_job(lab, counter, host):
    """Past the commands, which check first. h2 holds the task, and h3 vouches for the user to it."""
    done = lab.sh(host, PYTHON, "raw_requests.py", "every_request_about", counter.job, user="user2")
    answers = done.stdout.splitlines()
    assert len(answers) == 18
    assert [answer for answer in answers if not answer.startswith("refused belongs to user1")] == []
    counter.goes_on()


def test_nobody_restores_another_users_checkpoint(lab):
    job, finish = paused(lab, "pause(); print(os.getuid())")
    lab.sh("h1", "sojourn", "checkpoint", "--stop", job, user="user1")
    assert "belongs to user1" in lab.sh("h2", "sojourn", "restore", job, user="user2", expect=3).stderr
    lab.sh("h2", "sojourn", "restore", job)
    assert finish() == lab.sh("h1", "id", "-u", "user1").stdout  # though root restored it


def test_what_a_caller_claims_of_itself_counts_for_nothing(lab, counter):
    submit = PYTHON, "raw_requests.py", "submit_with_false_claims", counter.job
    bounds = ("nice", "-n", "3", "prlimit", "--nofile=300", "setpriv", "--no-new-privs")
    job = lab.sh("h1", *bounds, *submit, user="user2").stdout.strip()
    assert job != counter.job
    real = lab.sh("h1", *bounds, "sh", "-c", "id; nice; ulimit -Hn; grep NoNewPrivs /proc/self/status", user="user2")
    assert lab.sh("h1", "sojourn", "logs", "--follow", job).stdout == real.stdout


def test_a_process_with_a_group_that_its_user_lacks_is_not_theirs_to_adopt(lab):
    as_user = ("setpriv", "--reuid=user1", "--regid=user1", "--groups=6")
    pid = lab.sh("h1", *as_user, "sh", "-c", "nohup sleep 600 </dev/null >/dev/null 2>&1 & echo $!").stdout.strip()
    assert "is in the group 6, and user1 is not" in lab.sh("h1", "migrate", pid, "h3", user="user1", expect=3).stderr
    lab.sh("h1", *as_user, "migrate", "--check", pid, "h3")
    lab.sh("h1", "kill", pid)


# Tasks

BOUNDS = ("nice", "-n", "4", "prlimit", "--nproc=900:1000", "setpriv", "--no-new-privs", "--bounding-set=-net_raw")
BOUNDS += ("--reuid=user1", "--regid=user1", f"--groups={','.join(map(str, range(3000, 3020)))}")


def test_a_task_has_its_callers_bounds_and_keeps_them_through_a_move_and_a_restore(lab):
    (native,) = lab.sh("h1", *BOUNDS, "python3", "credentials.py").stdout.splitlines()
    assert {"NoNewPrivs": "1", "Seccomp": "2", "CapPrm": "0" * 16, "dumpable": 0}.items() <= json.loads(native).items()
    run = ("sojourn", "run", "--detach", "--on", "h1", "python3", "credentials.py", "moved", "restored")
    job = lab.sh("h1", *BOUNDS, *run).stdout.strip()
    lab.await_output(job, "\n")
    lab.move(job, "h3")
    (lab.shared / "moved").touch()
    until(lambda: lab.logs_of(job).count("\n") == 2, "its second report")
    lab.sh("h1", "sojourn", "checkpoint", "--stop", job)
    lab.sh("h1", "sojourn", "restore", job, "--on", "h1")
    (lab.shared / "restored").touch()
    seen = lab.sh("h1", "sojourn", "logs", "--follow", job).stdout.splitlines()
    assert list(map(json.loads, seen)) == [json.loads(native)] * 3


def test_an_adopted_process_keeps_its_bounds(lab):
    detach = "nohup python3 credentials.py adopted </dev/null >>adopted.out 2>&1 & echo $!"
    pid, written = lab.sh("h1", *BOUNDS, "sh", "-c", detach).stdout.strip(), lab.shared / "adopted.out"
    until(lambda: written.exists() and written.read_text(), "its first report")
    task = lab.ask("h1", "migrate", pid, "h3")["task"]
    (lab.shared / "adopted").touch()
    lab.sh("h1", "sojourn", "wait", task)
    before, after = map(json.loads, written.read_text().splitlines())
    assert before == after


def test_tasks_share_no_keyring_with_their_migrator_or_each_other(lab):
    """As under systemd, or after `sudo`, the migrator has a session keyring."""
    keyctl = NATIVE["keyctl"]
    add = "import ctypes; call = ctypes.CDLL(None).syscall\n"
    add += f"add = lambda name: call({keyctl - 2}, b'user', name, b'x', ctypes.c_size_t(1), -3)\n"
    start = f"call({keyctl}, 1, None); assert add(b'roots-key') > 0; from sojourn_testbed.cluster import Cluster\n"
    lab.daemon("h1", "migrator", "kill")
    subprocess.run(
        [sys.executable, "-c", f"{add}{start}Cluster('{lab.name}').daemon('h1', 'migrator', 'start')"], check=True
    )
    until(lambda: lab.sh("h1", "sojourn", "run", "--on", "h1", "true", expect=None).returncode == 0, "the migrator")
    _, finish = paused(lab, f"{add}add(b'first-users-key'); pause(); print(open('/proc/keys').read())")
    others = lab.sh("h1", "sojourn", "run", "--on", "h1", "cat", "/proc/keys", user="user2").stdout
    own = finish()
    assert "first-users-key" in own
    assert "first-users-key" not in others
    assert "roots-key" not in own + others


# Paths


@pytest.fixture
def vault(lab):
    """A folder of root's on h1 and h3. Its time shows whatever is made in it, however briefly."""
    look = "stat -c '%i %.9Y' /srv/vault; ls -Al /srv/vault; cat /srv/vault/secret"
    for host in ("h1", "h3"):
        lab.sh(host, "sh", "-c", "mkdir -p /srv/vault; umask 077; echo root-only >/srv/vault/secret")
    before = [lab.sh(host, "sh", "-c", look).stdout for host in ("h1", "h3")]
    yield
    assert [lab.sh(host, "sh", "-c", look).stdout for host in ("h1", "h3")] == before


def test_links_in_a_tasks_folders_travel_as_links_and_still_work(lab, vault):
    program = """
os.symlink("/srv/vault/secret", "/tmp/file"), os.symlink("/srv/vault", "/var/tmp/folder")
os.symlink("/etc/hostname", "/dev/shm/name"), os.chdir("/tmp")
server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
server.bind("near"), server.listen(), client.connect("near"); far = server.accept()[0]
pause(); client.send(b"here")
print(os.readlink("/tmp/file"), os.readlink("/var/tmp/folder"), open("/dev/shm/name").read().strip(), far.recv(9))"""
    job, finish = paused(lab, program)
    lab.move(job, "h3", "h1")
    lab.sh("h1", "sojourn", "checkpoint", "--stop", job)
    lab.sh("h1", "sojourn", "restore", job, "--on", "h3")
    assert finish() == "/srv/vault/secret /srv/vault h3 b'here'\n"
    left = lab.show(job)["left_in"]
    assert "Permission denied" in lab.sh("h3", "cat", f"{left}/tmp/file", user="user1", expect=1).stderr


SWAPS = {
    # Only mapped, since one with a descriptor is refused before the freeze.
    "a deleted file": "import ctypes; fd = os.open('/tmp/d/secret', os.O_RDWR | os.O_CREAT); os.write(fd, b'x'); "
    "ctypes.CDLL(None).mmap(None, 1, 1, 1, fd, None); os.close(fd); os.unlink('/tmp/d/secret')",
    "a socket": "held = socket.socket(socket.AF_UNIX); held.bind('/tmp/d/secret'); os.unlink('/tmp/d/secret')",
}


@pytest.mark.parametrize("held", SWAPS)
def test_a_restore_makes_nothing_through_a_link_that_has_taken_a_folders_place(lab, vault, held):
    swap = "os.rmdir('/tmp/d'); os.symlink('/srv/vault', '/tmp/d')"
    program = f"os.mkdir('/tmp/d'); {SWAPS[held]}; {swap}; pause(); print('on')"
    job, finish = paused(lab, program)
    assert lab.ask("h1", "migrate", job, "h3", expect=None)["outcome"] == "rolled-back"
    assert finish() == "on\n"


def test_a_sockets_name_cannot_climb_out_of_the_pod(lab, vault):
    program = """
os.makedirs("/tmp/a/b/c"), os.makedirs("/tmp/a/srv/vault"), os.symlink("a/b/c", "/tmp/d")
held = socket.socket(socket.AF_UNIX); held.bind("/tmp/d/../../srv/vault/secret")
os.unlink("/tmp/a/srv/vault/secret"), os.unlink("/tmp/d"), os.mkdir("/tmp/d"), pause(), print("on")"""
    job, finish = paused(lab, program)
    assert [reason["code"] for reason in lab.ask("h1", "migrate", job, "h3", expect=3)["reasons"]] == ["host-socket"]
    assert finish() == "on\n"


def test_no_path_that_is_copied_in_leads_out_of_the_pod(lab, vault):
    copy = PYTHON, "raw_requests.py", "copy_in_to_paths_outside_the_pod"
    assert lab.sh("h1", *copy, user="user1").stdout == "refused\n" * 6


# Secrets

SEARCH = """if True:
    import contextlib, glob, os, sys
    forms = sys.stdin.buffer.read().split()
    def content(place):
        with open(place, "rb") as file:
            if not place.endswith("own-folders/image"):
                return file.read()
            fd, end, parts = file.fileno(), 0, []
            with contextlib.suppress(OSError):  # The image has gigabytes of holes, and ends with one.
                while True:
                    start = os.lseek(fd, end, os.SEEK_DATA)
                    end = os.lseek(fd, start, os.SEEK_HOLE)
                    parts.append(os.pread(fd, end - start, start))
            return b"".join(parts)
    places = glob.glob("/proc/[0-9]*/environ") + glob.glob("/proc/[0-9]*/cmdline")
    tops = ["/var/lib/sojourn", "/run/sojourn", "/tmp", "/var/tmp", "/dev/shm"]
    for folder, folders, files in (found for top in tops for found in os.walk(top)):
        folders[:] = [name for name in folders if name not in ("criu", "released")]  # a checkout has a sample
        places += [os.path.join(folder, name) for name in files]
    for place in filter(os.path.isfile, places):
        try:
            data = content(place)
        except OSError:
            continue
        if any(form in data for form in forms) or data.startswith(b"SJCK"):
            print(place)
"""


def test_an_environment_and_a_checkpoint_are_closed_to_others_and_in_no_log_or_report(lab):
    secret = secrets.token_hex(16)
    forms = secret, base64.b64encode(f"TOKEN={secret}".encode()).decode()  # as JSON has bytes
    as_user = {"user": "user1", "env": os.environ | {"TOKEN": secret}}
    lab.sh("h1", "sojourn", "run", "no-such-program", expect=127, **as_user)
    keep = "echo $TOKEN | tee /tmp/token; exec sleep 600"
    job = lab.sh(
        "h1", "sojourn", "run", "--detach", "--restart", "--on", "h3", "sh", "-c", keep, **as_user
    ).stdout.strip()
    lab.await_output(job, secret)
    lab.move(job, "h1")
    lab.sh("h1", "sojourn", "checkpoint", job)

    as_root = lab.sh("h1", "python3", "-c", SEARCH, input=" ".join(forms)).stdout
    for part in ("/balancer/", "/checkpoints/", "/own-folders/image", "/environ"):
        assert part in as_root
    assert lab.sh("h1", "python3", "-c", SEARCH, input=" ".join(forms), user="user2").stdout == ""
    reports = "for report in 'ps --all' hosts moves \"show $0\" \"why $0\" 'why h1'; do sojourn $report --json; done"
    said = lab.sh("h1", "sh", "-ec", reports, job).stdout
    lab.sh("h1", "sojourn", "signal", "KILL", job)
    said += "".join(log.read_text() for log in lab.logs.iterdir())
    assert job in said
    assert [form for form in forms if form in said] == []
