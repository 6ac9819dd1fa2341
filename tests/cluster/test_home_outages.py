"""A task outlasts whatever happens to its home, or is held with the cause. The home is h2, and h1 has the balancer."""

import os
import signal
import socket

import pytest

from sojourn_migrator import failpoints
from tests.cluster.faults.host import Host
from tests.cluster.homes import HomeFolder
from tests.cluster.lab import until

WRITER = """
    log, data = open("log", "a", 1), os.open("data", os.O_RDWR | os.O_CREAT)
    for step in "ab":
        print(step, file=log); os.write(data, step.encode() * 3_000_000); os.fsync(data); os.mkdir(step)
        pause(step)
"""


@pytest.fixture
def home(lab):
    return HomeFolder(lab, host="h2")


def check_written(home):
    assert home.sh("cat log; ls -d a b; wc -c <data; tr -s ab <data").split() == ["a", "b", "a", "b", "6000000", "ab"]


def servers(lab):
    return (lab.cgroup("h2", "keepers") / "home-files").processes()


def test_a_task_waits_for_a_silent_home_and_only_when_it_needs_it(lab, home):
    writer, idle = home.start(WRITER, "h3").reach("a"), home.start("os.chdir('/'); pause('set')", "h3").reach("set")
    doomed = home.start("pause('set'); open('x', 'w')", "h3").reach("set")
    lab.cut("h2")
    try:
        writer.open_gate("a"), doomed.open_gate("set")
        assert "its home h2" in writer.await_reason("home-silent")
        assert "does not answer" in lab.sh("h1", "migrate", writer.id, "h1", expect=3).stderr
        lab.move(idle.id, "h1")
        idle.finish("set")
        doomed.await_reason("home-silent")
        lab.sh("h1", "sojourn", "signal", "TERM", doomed.id)
        lab.sh("h1", "sojourn", "wait", doomed.id, expect=128 + signal.SIGTERM)
    finally:
        lab.heal("h2")
    writer.finish("b")
    check_written(home)


def test_a_move_asks_a_home_again_that_was_last_reported_silent(lab, home):
    earlier = set(servers(lab))
    writer = home.start(WRITER, "h3").reach("a")
    (server,) = set(servers(lab)) - earlier
    os.kill(server, signal.SIGSTOP)
    try:
        writer.open_gate("a")
        writer.await_reason("home-silent")
        moving = lab.begin("h1", "migrate", writer.id, "h1")
        until(lambda: moving.poll() is not None or lab.show(writer.id, "h3")["state"] == "moving", "the move to begin")
    finally:
        os.kill(server, signal.SIGCONT)
    assert moving.wait(60) == 0, moving.communicate()
    writer.finish("b")
    check_written(home)


def test_a_task_has_not_ended_until_its_home_has_its_last_writes(lab, home):
    """The exit of a program with threads looks like a kill, which ends its wait for the home."""
    program = """
        import threading
        for _ in range(4): threading.Thread(target=time.sleep, args=(999,), daemon=True).start()
        fd = os.open(os.environ["SOJOURN_JOB"], os.O_WRONLY | os.O_CREAT); os.write(fd, bytes(2 << 20)); pause("set")
        os.write(fd, bytes(2 << 20)); os._exit(0)
    """
    kept, cancelled = (home.start(program, "h3").reach("set") for _ in range(2))
    lab.cut("h2")
    try:
        kept.open_gate("set"), cancelled.open_gate("set")
        until(lambda: not any(pod.populated() for pod in lab.pods("h3")), "the programs to exit")
        assert {lab.show(job.id)["state"] for job in (kept, cancelled) if job.await_reason("home-silent")} == {
            "running"
        }
        lab.sh("h1", "sojourn", "cancel", cancelled.id)
        assert "was cancelled before" in cancelled.await_reason("home-write-failed")
    finally:
        lab.heal("h2")
    kept.finish()
    assert int(home.sh(f"wc -c <{kept.id}")) == 4 << 20
    until(lambda: not servers(lab), "the servers of ended tasks to exit")


def test_a_pod_ends_though_its_client_waits_for_its_own_mapped_pages(lab, home):
    program = """
        import mmap
        f = open("file", "w+b"); f.truncate(4096); fcntl.lockf(f, fcntl.LOCK_EX); pages = mmap.mmap(f.fileno(), 0)
        pages[0] = 1; pause("set"); fcntl.lockf(f, fcntl.LOCK_UN)
    """
    job = home.start(program, "h3").reach("set")
    lab.cut("h2")
    try:
        job.open_gate("set")
        job.await_reason("home-silent")
        lab.kill_keeper("h3", job.id)
        until(lambda: not lab.cgroup("h3", "keepers").populated(), "the pod to end", 30)
    finally:
        lab.heal("h2")


def test_a_job_waits_in_the_queue_for_its_silent_home(lab, home):
    lab.sh("h3", "sojourn", "drain", "h3")
    job = home.start("open('x', 'w').write('x')", "h3")
    lab.cut("h2")
    try:
        lab.sh("h3", "sojourn", "undrain", "h3")
        until(lambda: f"{job.id}.0 did not start on h3. The job's home" in lab.log_of("h1", "balancer"), "a try")
    finally:
        lab.heal("h2")
    job.finish()
    assert home.sh("cat x") == "x"


def test_killing_daemons_and_the_server_costs_nothing(lab, home):
    job = home.start(f"    lock = open('lock', 'w'); fcntl.flock(lock, 2){WRITER}", "h3").reach("a")
    for host in ("h2", "h3"):
        lab.daemon(host, "migrator", "kill")
    job.open_gate("a")
    until(lambda: home.sh("ls -d b || true"), "the task to go on without daemons")
    for pid in servers(lab):
        os.kill(pid, signal.SIGKILL)
    lab.daemon("h1", "balancer", "kill")
    for host in ("h2", "h3"):
        lab.daemon(host, "migrator", "start")
    until(lambda: "FLOCK" in home.sh("grep :$(stat -c %i lock) /proc/locks || true"), "the lock to be taken again")
    lab.daemon("h1", "balancer", "start")
    job.finish("b")
    check_written(home)


def test_after_the_homes_reboot_a_task_goes_on_unless_it_has_lost_something(lab, home):
    writer = home.start(f"    lock = open('kept', 'w'); fcntl.lockf(lock, 2){WRITER}", "h3").reach("a")
    locker = home.start("f = open('taken', 'w'); fcntl.flock(f, 2); pause('set')", "h3").reach("set")
    deleter = home.start("f = open('gone', 'w'); os.remove('gone'); pause('set')", "h3").reach("set")
    lab.daemon("h3", "migrator", "stop")  # The rival below must be the first to lock.
    try:
        lab.crash("h2")
        writer.open_gate("a")
        lab.boot("h2")
        rival = lab.begin("h2", "flock", f"{home.path}/taken", "sh", "-c", "echo; read _", stdin=-1, user="user1")
        rival.stdout.readline()
    finally:
        lab.daemon("h3", "migrator", "cont")
    writer.finish("b")
    check_written(home)
    assert "taken" in locker.await_reason("lock-lost")
    assert lab.show(locker.id)["state"] == "suspended"
    assert "deleted file" in deleter.await_reason("home-lost-file")
    rival.communicate(b"\n")
    for job in (locker, deleter):
        lab.sh("h1", "sojourn", "resume", job.id)
        job.finish("set")


def test_a_task_is_held_if_its_home_crashes_before_it_has_synced_what_the_task_wrote_there(lab, home):
    journal = "/var/lib/sojourn/migrator/journal/unsynced"
    synced, unsynced = (home.start("open('out', 'w').write('x'); pause('set')", "h2").reach("set") for _ in range(2))
    (failpoint := Host(lab, "h2", 0).path(f"{failpoints.FOLDER}/syncing-home")).parent.mkdir(0o700, exist_ok=True)
    for job in (synced, unsynced):
        with socket.create_server(str(failpoint), family=socket.AF_UNIX):  # This stands for a busy disk.
            lab.move(job.id, "h3", user="user1")
            assert lab.sh("h2", "ls", journal).stdout
            failpoint.unlink()
            if job is unsynced:
                lab.crash("h2")
                lab.boot("h2")
        until(lambda: not lab.sh("h2", "ls", journal).stdout, "the journal to be empty")
    assert "crashed just after it had left" in unsynced.await_reason("home-lost-file")
    assert lab.show(unsynced.id)["state"] == "suspended"
    lab.sh("h1", "sojourn", "resume", unsynced.id)
    for job in (synced, unsynced):
        job.finish("set")


@pytest.mark.parametrize("next_host", ["h1", "h2"])
def test_a_copy_that_the_balancer_has_given_up_can_write_no_more(fresh, next_host):
    lab = fresh
    home = HomeFolder(lab, host="h2")
    program = "log = open('log', 'a', 1); pause('set'); print(os.getpid(), file=log); pause('written')"
    job = home.start(program, "h3", "--restart", "--hosts", f"h3,{next_host}").reach("set")
    stale = lab.keeper_pid("h3", job.id)
    for role in ("migrator", "monitor"):  # The task and its connection to the home go on.
        lab.daemon("h3", role, "stop")
    until(lambda: lab.sh("h1", "sojourn", "forget", "h3", expect=None).returncode == 0, "h3 to be forgotten")
    until(lambda: (task := lab.show(job.id))["state"] == "running" and task["host"] != "h3", "the job to start again")
    job.reach("set").open_gate("set")
    job.reach("written")
    assert os.path.exists(f"/proc/{stale}")
    job.finish("written")
    assert len(home.sh("cat log").split()) == 1
