"""Bad input and tasks that cannot move: a plain message, the design's exit code, and the task goes on."""

import json

import pytest

from tests.cluster.faults.host import Host
from tests.cluster.faults.pausing import paused_at
from tests.cluster.lab import BY_HAND, PROGRAMS, PYTHON, Counter, until


@pytest.fixture(scope="module")
def counter(lab):
    counter = Counter(lab)
    yield counter
    counter.finish()


VERBS = ("cancel", "logs", "show", "signal TERM", "suspend", "resume", "checkpoint", "restore")


def complaint(lab, *command, expect, host="h1", user=None):
    done = lab.sh(host, *command, user=user, expect=expect)
    assert done.stdout == ""
    assert done.stderr.count("\n") == 1
    return done.stderr


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("migrate zz99 h2", 2, "no task or job 'zz99'"),
        ("migrate JOB h22", 2, "no host 'h22'. Did you mean h2?"),
        ("migrate JOB h1", 2, "already on h1"),
        ("migrate 999999 h2", 2, "no process 999999"),
        ("migrate 0 h2", 2, "no process 0"),
        ("migrate 99999999999999999999 h2", 2, "no process 9999"),
        ("migrate 1 h2", 3, "a part of this host"),
        ("sojourn run --copy-in /none -- true", 125, "Cannot copy in /none: No such file"),
        ("sojourn run --copy-in /dev/zero -- true", 125, "no file, folder or link"),
        ("sojourn run --copy-in /proc/cpuinfo -- true", 125, "it has no size"),
        ("sojourn run -n 0 -- true", 125, "1<=x<=256"),
        ("sojourn run -n 2 --tty -- true", 125, "Only a single task"),
        ("sojourn run --kill-signal TERN -- true", 125, "Did you mean TERM?"),
        ("sojourn run --checkpoint-every soon -- true", 125, "not a duration"),
        ("sojourn run --escape q -- true", 125, "not a control key"),
        ("sojourn run -n 3 -- no-such-program", 127, "no-such-program: command not found"),
        ("sojourn signal HUPP JOB", 2, "no signal 'HUPP'"),
        ("sojourn signal HUP zz99", 2, "no task or job"),
        ("sojourn restore JOB", 3, "is running"),
        ("sojourn restore JOB --on h9", 2, "no host 'h9'"),
        ("sojourn run --copy-in /tmp -- true", 125, "not all of it"),
        ("sojourn run --copy-in /etc/passwd --copy-in /bin/passwd -- true", 125, "would both be /tmp/passwd"),
        ("sojourn run --copy-in /etc/passwd -- /tmp/passwd", 126, "Permission denied"),
        ("migrate", 2, "Missing argument 'TASK-OR-PID'"),
        ("sojourn show zz99", 2, "no task or job"),
        ("sojourn logs zz99", 2, "no task or job"),
        ("sojourn cancel zz99", 2, "no task or job"),
        ("sojourn wait zz99", 125, "no task or job"),
        ("sojourn show \udcff", 2, "not valid UTF-8"),
        ("sojourn frobnicate", 2, "No such command"),
        ("sojourn run", 125, "Missing argument"),
        ("sojourn run --memory lots -- true", 125, "not a size"),
        ("sojourn run --memory 512 -- true", 125, "at least 16.0 MiB"),
        ("sojourn run --on h9 -- true", 125, "no host 'h9'"),
        ("sojourn run --name 12 -- true", 125, "stands for a PID"),
        ("sojourn run -- no-such-program", 127, "no-such-program: command not found"),
        ("sojourn run --detach -- no-such-program", 127, "no-such-program: command not found"),
        ("sojourn run -- /etc/passwd", 126, "/etc/passwd: Permission denied"),
    ],
)
def test_bad_input(lab, counter, command, status, words):
    assert words in complaint(lab, *command.replace("JOB", counter.job).split(), expect=status)
    assert [task["job"] for task in lab.ask("h1", "sojourn", "ps")] == [counter.job]


def test_a_missing_folder(lab):
    script = "mkdir /opt/here; cd /opt/here; sojourn run --on h2 -- true"
    assert "/opt/here: No such file or directory (on h2)" in complaint(lab, "sh", "-c", script, expect=125)
    script = "mkdir /srv/gone; cd /srv/gone; rmdir /srv/gone; exec sojourn run -- true 2>&1"
    assert "working folder" in lab.sh("h1", "sh", "-c", script, expect=125).stdout


@pytest.mark.parametrize("command", ["migrate JOB h2", *(f"sojourn {verb} JOB" for verb in VERBS)])
def test_another_users_job_is_refused(lab, counter, command):
    words = command.replace("JOB", counter.job).split()
    assert "belongs to user1" in complaint(lab, *words, host="h3", user="user2", expect=3)


def test_the_holder_checks_the_user_itself(lab, counter):
    done = lab.sh("h3", PYTHON, "raw_requests.py", "read_output", counter.job, user="user2", expect=1)
    assert "belongs to user1" in done.stderr


def test_a_working_folder_is_bound_only_under_its_real_path(lab):
    done = lab.sh("h1", PYTHON, "raw_requests.py", "submit_from_linked_folder", user="user1", expect=1)
    assert "not its real one" in done.stderr
    lab.sh("h1", "test", "-e", "/srv/made", expect=1)


def test_a_path_that_is_swapped_after_the_check_gains_nothing(fresh):
    """The task may read `theirs` and write `mine`. While its pages travel, `mine` becomes a link to `theirs`."""
    (fresh.shared / "theirs").write_text("root's\n")
    (fresh.shared / "theirs").chmod(0o644)
    program = """if True:
        import os, time
        os.umask(0o022)
        theirs, mine, ballast = open("theirs"), open("mine", "wb", 0), os.urandom(24 << 20)
        mine.write(b"user's\\n"), mine.seek(0), print("set", flush=True)
        while not os.path.exists("go"): time.sleep(0.05)
        mine.write(b"hacked")
    """
    job = fresh.start("python3", "-c", program, user="user1")
    fresh.await_output(job, "set")
    fresh.throttle("h2", "50mbit")
    migrate = fresh.begin("h1", "migrate", job, "h2", "--mode", "stop", text=True)
    received = lambda: int(fresh.sh("h2", "cat", "/sys/class/net/eth0/statistics/rx_bytes").stdout)  # noqa: E731
    until(lambda: received() > 10 << 20, "the pages to be well on their way")
    (fresh.shared / "mine").unlink()
    (fresh.shared / "mine").symlink_to("theirs")
    assert "theirs is not what was checked" in migrate.communicate(timeout=120)[1]
    (fresh.shared / "go").touch()
    fresh.sh("h1", "sojourn", "wait", job)
    assert (fresh.shared / "theirs").read_text() == "root's\n"


ALSO = {
    "confined": ["foreign-ids"],  # in its own user namespace it has every capability
    "file-not-shared": ["wrote-on-host"],  # it has created the file
}
OBSTACLES = {
    "file-not-shared": ("", "f = open('/opt/open/result', 'w')"),
    "folder-not-shared": ("", "os.chdir('/opt/open')"),
    "file-missing": ("mkdir /opt/only", "f = os.open('/opt/only', os.O_RDONLY)"),
    "files-too-large": ("truncate -s 2G /opt/huge; echo $(hostname) >>/opt/huge", "f = open('/opt/huge')"),
    "traced": ("", "import ctypes\nif os.fork(): os._exit(os.wait()[1])\nctypes.CDLL(None).ptrace(0, 0, 0, 0)"),
    "foreign-ids": (
        "cp /bin/sleep /srv/nap; chmod 4755 /srv/nap",
        "import atexit, subprocess; atexit.register(subprocess.Popen(['/srv/nap', '600']).kill)",
    ),
    "file-closed": ("echo a >/opt/closed; [ $(hostname) = h1 ] || chmod 600 /opt/closed", "f = open('/opt/closed')"),
    "shared-lock": ("", "import fcntl; f = open('locked', 'w'); fcntl.flock(f, fcntl.LOCK_EX)"),
    "shared-lock through a mapping": (
        "",
        "import ctypes, fcntl; f = open('mapped', 'w+'); f.truncate(9); fcntl.flock(f, 2)\n"
        "ctypes.CDLL(None).mmap(None, 9, 3, 1, f.fileno(), 0); f.close()",
    ),
    "main-thread-gone": (
        "",
        "import ctypes, threading\ndef rest():\n  while open('/proc/self/stat').read().split()[2] != 'Z': pass\n"
        "  print('set', flush=True)\n  while not os.path.exists('main-thread-gone'): time.sleep(0.05)\n  os._exit(0)\n"
        "threading.Thread(target=rest).start(); ctypes.CDLL(None).pthread_exit(0)",
    ),
    "host-socket": ("", "import socket; s = socket.socket(socket.AF_UNIX); s.bind(os.path.abspath('own.sock'))"),
    "connection-busy": (
        "",
        "import socket; s = socket.create_server(('', 9000)); c = socket.create_connection(('localhost', 9000))\n"
        "far = s.accept(); c.setblocking(False); c.send(bytes(1 << 24)); c.close()",
    ),
    "device": ("", "f = open('/dev/fuse')"),
    "confined": ("", "import ctypes; assert ctypes.CDLL(None).unshare(0x10000000) == 0"),
    "file-unlinked": ("", "f = open('.nfs000000000123456700000001', 'w')"),  # as an NFS client renames it
    "kernel-object": ("", "import ctypes; assert ctypes.CDLL(None).syscall(425, 1, bytes(120)) > 0"),  # io_uring
}


@pytest.mark.parametrize("case", OBSTACLES)
def test_a_task_that_cannot_move_is_refused_and_goes_on(lab, case):
    (preparation, statement), code = OBSTACLES[case], case.split()[0]
    for host in ("h1",) if code == "file-missing" else ("h1", "h2"):
        lab.sh(host, "sh", "-c", f"mkdir -pm 777 /opt/open; {preparation}")
    wait = f"while not os.path.exists('{lab.shared}/{case}'): time.sleep(0.05)"
    job = lab.start("python3", "-c", f"import os, time\n{statement}\nprint('set', flush=True)\n{wait}", user="user1")
    lab.await_output(job, "set")
    for check in [()] if code == "connection-busy" else [("--check",), ()]:
        move = lab.ask("h1", "migrate", *check, job, "h2", expect=3)
        assert (move["outcome"], {reason["code"] for reason in move["reasons"]}) == (
            "refused",
            {code, *ALSO.get(code, ())},
        )
        assert code == "connection-busy" or move["reasons"][-1]["message"].startswith("Its process 30")
    assert lab.show(job)["reasons"] == move["reasons"]
    assert "running*" in next(row for row in lab.sh("h1", "sojourn", "ps").stdout.splitlines() if job in row)
    (seen,) = [task for task in lab.ask("h3", "sojourn", "ps", user="user2") if task["job"] == job]
    for row in (seen, lab.ask("h3", "sojourn", "moves", user="user2")[-1]):
        assert {reason["message"] for reason in row["reasons"]} == {f"({reason['code']})" for reason in move["reasons"]}
    assert not [name for name in lab.leftovers("h2") if job in name]
    (lab.shared / case).touch()
    lab.sh("h1", "sojourn", "wait", job)


def test_a_file_that_is_the_same_by_content_is_no_obstacle(lab):
    for host in ("h1", "h2"):
        lab.sh(host, "sh", "-c", "seq 1000 >/opt/copy")
    job = lab.start("sh", "-c", "exec </opt/copy; read a; echo $a; until [ -e copy.go ]; do sleep 0.05; done; head -1")
    lab.await_output(job, "1")
    assert lab.ask("h1", "migrate", "--check", job, "h2")["outcome"] == "movable"
    lab.move(job, "h2")
    (lab.shared / "copy.go").touch()
    lab.sh("h1", "sojourn", "wait", job)
    assert lab.logs_of(job) == "1\n2\n"


def test_every_obstacle_is_listed_at_once_and_the_check_changes_nothing(lab):
    program = f"""import os, socket, time
{OBSTACLES["shared-lock"][1]}
device, result = open("/dev/fuse"), open("/var/lock/result", "w")
service, s = (socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) for _ in range(2))
service.bind("/var/lock/service"), s.connect("/var/lock/service"), print("set", flush=True), time.sleep(600)"""
    lab.sh("h1", "mkdir", "-pm1777", "/run/lock")
    job = lab.start("python3", "-c", program, user="user1")
    lab.await_output(job, "set")
    reasons = lab.ask("h1", "migrate", "--check", job, "h2", expect=3)["reasons"]
    expected = {"shared-lock", "device", "file-not-shared", "wrote-on-host", "host-socket"}
    assert {reason["code"] for reason in reasons} == expected
    assert [move for move in lab.ask("h1", "sojourn", "moves") if move["task"].startswith(job)] == []
    lab.sh("h1", "sojourn", "cancel", job)


def test_what_criu_cannot_dump_is_rolled_back_with_its_own_error(lab):
    """The task takes its pair of sockets apart only after pre-flight, which would refuse it."""
    program = """if True:
        import os, socket, time
        near, far = socket.socketpair(type=socket.SOCK_DGRAM)
        other = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        other.bind("/tmp/other"), print("begun", flush=True)
        while not os.path.exists("undumped.set"): time.sleep(0.05)
        far.connect("/tmp/other"), print("set", flush=True)  # no name leads to near's peer
        while not os.path.exists("undumped.go"): time.sleep(0.05)
        far.send(b"unharmed"), print(other.recv(99).decode())
    """
    job = lab.start("python3", "-c", program, user="user1")
    lab.await_output(job, "begun")
    sides = {"source": Host(lab, "h1", disk_mib=None)}
    with paused_at("prepared", sides, job, lambda: lab.begin("h1", "migrate", "--json", job, "h2")) as migrate:
        (lab.shared / "undumped.set").touch()
        lab.await_output(job, "set")
    (reason,) = json.loads(migrate.communicate(timeout=60)[0])["reasons"]
    assert (migrate.returncode, reason["code"]) == (1, "criu")
    assert "unreachable peer" in reason["message"]
    assert "Error" in lab.sh("h1", "cat", reason["message"].split("Its log is ")[1].split()[0]).stdout
    (lab.shared / "undumped.go").touch()
    lab.sh("h1", "sojourn", "wait", job)
    assert lab.logs_of(job) == "begun\nset\nunharmed\n"


def test_a_destination_whose_kernel_lacks_what_the_task_uses(fresh):
    """A seccomp filter takes timerfd_create from the destination's migrator."""
    fresh.daemon("h2", "migrator", "kill")
    fresh.begin("h2", fresh.compile(PROGRAMS / "without_timerfd.c"), "sojourn-migrator")
    until(lambda: fresh.sh("h2", "sojourn", "ps", expect=None).returncode == 0, "the migrator to serve")
    program = "import ctypes, time; ctypes.CDLL(None).timerfd_create(1, 0); print('set', flush=True); time.sleep(600)"
    needy, other = fresh.start("python3", "-c", program), fresh.start("sleep", "600")
    fresh.await_output(needy, "set")
    assert "h2's kernel lacks timerfd" in complaint(fresh, "migrate", "--check", needy, "h2", expect=3)
    fresh.sh("h1", "migrate", "--check", other, "h2")


def test_a_destination_without_room(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, config=BY_HAND + '[hosts.h2]\nmemory_reserve = "100TiB"\n')
    counter = Counter(lab)
    assert "h2 has 0 B of memory to spare" in complaint(lab, "migrate", counter.job, "h2", expect=3)
    lab.sh("h3", "mount", "-t", "tmpfs", "-o", "size=1m", "small", "/var/lib/sojourn/migrator/pods")
    assert "h3 has 1.0 MiB free in" in complaint(lab, "migrate", counter.job, "h3", expect=3)
    counter.finish()


def test_a_disk_that_fills_during_the_move(fresh):
    job = fresh.start("sh", "-c", "head -c 64M /dev/urandom >/tmp/big; echo full; exec sleep 600")
    fresh.await_output(job, "full")
    fresh.sh("h2", "mount", "-t", "tmpfs", "-o", "size=100m", "small", "/var/lib/sojourn/migrator/pods")
    fresh.throttle("h2", "50mbit")
    migrate = fresh.begin("h1", "migrate", job, "h2", "--mode", "stop", text=True)
    used_mib = lambda: int(fresh.sh("h2", "du", "-sm", "/var/lib/sojourn/migrator/pods").stdout.split()[0])  # noqa: E731
    until(lambda: used_mib() > 4, "the file to begin to arrive")
    fresh.sh("h2", "mount", "-o", "remount,size=62m", "/var/lib/sojourn/migrator/pods")
    fresh.throttle("h2", "off")
    assert "No space left on device" in migrate.communicate(timeout=120)[1]
    assert migrate.returncode == 1
    fresh.move(job, "h3")


def test_daemons_that_are_down(fresh):
    counter = Counter(fresh, on="h2")
    fresh.daemon("h3", "migrator", "kill")
    assert "not running" in complaint(fresh, "sojourn", "ps", host="h3", expect=4)
    assert "not running" in complaint(fresh, "sojourn", "run", "true", host="h3", expect=125)
    assert "migrator on h3 does not answer" in complaint(fresh, "migrate", counter.job, "h3", expect=4)
    assert "migrator on h3 does not answer" in complaint(fresh, "sojourn", "run", "--on", "h3", "true", expect=125)
    fresh.daemon("h1", "balancer", "kill")
    assert "balancer on h1 does not answer" in complaint(fresh, "sojourn", "run", "true", expect=125)
    assert "balancer" in complaint(fresh, "sojourn", "moves", expect=4)
    assert "name the host" in complaint(fresh, "migrate", counter.job, expect=4)
    assert [task["job"] for task in fresh.ask("h2", "sojourn", "ps")] == [counter.job]
    counter.finish(via="h2")
