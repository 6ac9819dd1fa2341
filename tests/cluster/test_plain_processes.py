"""`migrate PID`: a process that was started outside Sojourn becomes a task, or is left exactly as it was."""

import re
import secrets
import textwrap

import pytest

from sojourn.system.cgroups import Cgroup
from tests.cluster.lab import until

PRELUDE = """
import ctypes, mmap, os, socket, sys, time
def pause():
    print("set", flush=True)
    while not os.path.exists(sys.argv[1] + ".go"): time.sleep(0.02)
"""


class Plain:
    """Started from a shell, which waits for it and writes its status."""

    def __init__(self, lab, program, *, around="nohup {} >>$OUT 2>&1 </dev/null", user="user1", terminal=False):
        self._lab, self.out = lab, lab.shared / secrets.token_hex(4)
        source = self.out.with_suffix(".py")
        source.write_text(
            f"{PRELUDE}open(sys.argv[1] + '.pid', 'w').write(str(os.getpid()))\n{textwrap.dedent(program)}"
        )
        source.chmod(0o644)
        script = f"OUT={self.out}; {around.format(f'python3 {source} $OUT')} & wait $!; echo $? >$OUT.status"
        command = ("script", "-qec", f"set -m; {script}", "/dev/null") if terminal else ("sh", "-c", script)
        self.shell = lab.begin("h1", *command, user=user, stdin=-1)
        until(lambda: self.out.exists() and "set" in self.out.read_text(), "it to start")
        self.pid = self.out.with_suffix(".pid").read_text()

    def cgroup(self):
        return self._lab.sh("h1", "cat", f"/proc/{self.pid}/cgroup").stdout

    def finish(self):
        """Its output, and the status that its old parent saw."""
        self.out.with_suffix(".go").touch()
        self.shell.wait(60)
        until(lambda: "end" in self.out.read_text(), "it to end")
        return self.out.read_text().removeprefix("set\n"), int(self.out.with_suffix(".status").read_text())


@pytest.mark.parametrize("terminal", [False, True])
def test_it_becomes_a_task_and_sees_no_difference(lab, terminal):
    program = """
        import resource, subprocess, threading
        self = lambda: (os.getpid(), socket.gethostname(), os.getuid(), os.getgroups(), os.getcwd(), os.nice(0),
                        os.umask(0o27), resource.getrlimit(resource.RLIMIT_NOFILE))
        os.nice(3), os.umask(0o27)
        child = subprocess.Popen(["cat"], stdin=-1, stdout=-1)
        near, far = socket.socketpair(); near.send(b"pair")
        threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
        before, began = self(), time.monotonic()
        pause()
        print(self() == before, 0 < time.monotonic() - began < 200, child.communicate(b"child")[0], far.recv(9), "end")
        sys.exit(7)
    """
    plain = Plain(lab, program, terminal=terminal)
    assert lab.ask("h1", "migrate", "--check", plain.pid, "h2", user="user1")["outcome"] == "movable"
    assert lab.ask("h1", "sojourn", "ps") == []
    move = lab.ask("h1", "migrate", plain.pid, "h2", user="user1")
    (task,) = lab.ask("h3", "sojourn", "ps")
    assert (task["task"], task["user"], task["host"], task["command"][0]) == (move["task"], "user1", "h2", "python3")
    assert [name for name in lab.leftovers("h1") if move["task"] in name] == []
    lab.move(move["task"], "h3", "h1", user="user1")
    assert plain.finish() == ("True True b'child' b'pair' end\n", 137)
    lab.sh("h1", "sojourn", "wait", move["task"], expect=7)


def test_a_child_that_has_ended_can_still_be_waited_for(lab):
    program = """
        child = os.fork() or os._exit(5)
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        pause()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), "end")
    """
    plain = Plain(lab, program)
    task = lab.ask("h1", "migrate", plain.pid, "h2", user="user1")["task"]
    assert plain.finish() == ("5 end\n", 137)
    lab.sh("h1", "sojourn", "wait", task)


def test_root_may_adopt_it_and_no_other_user(lab):
    plain = Plain(
        lab,
        "open('/tmp/in', 'w').write('read'); f = open('/tmp/in'); pause(); print(os.getuid() > 0, f.read(), 'end')",
    )
    assert "belongs to user1" in lab.sh("h1", "migrate", plain.pid, "h2", user="user2", expect=3).stderr
    task = lab.ask("h1", "migrate", plain.pid)["task"]
    assert lab.show(task)["user"] == "user1"
    assert plain.finish()[0] == "True read end\n"
    lab.sh("h1", "sojourn", "wait", task)


TIES = {
    "terminal": ("", {"around": "{} >$OUT", "terminal": True}),
    "pipe": ("", {"around": "{} 2>&1 </dev/null | cat >$OUT"}),
    "outside-connection": ("s = socket.create_server(('127.0.0.1', 0))", {}),
    "host-socket": (
        "a, b = socket.socketpair()\nif not os.fork(): os.fork() or (a.close(), b.recv(1)); os._exit(0)\n"
        "os.wait(), b.close()",
        {},
    ),
    "shared-memory": ("m = mmap.mmap(-1, 4096)\nif not os.fork(): os.fork() or pause(); os._exit(0)\nos.wait()", {}),
    "shared-descriptor": ("", {"around": "exec >$OUT 2>&1 </dev/null; {}"}),
    "left-behind": (
        "os.setpgid(0, 0)\nif not os.fork(): os.fork() or (os.closerange(0, 3), time.sleep(9)); os._exit(0)\nos.wait()",
        {},
    ),
    "file-not-shared": ("f = open('/tmp/written', 'w')", {}),
}


@pytest.mark.parametrize("code", TIES)
def test_what_cannot_follow_is_named_and_the_process_is_unharmed(lab, code):
    statement, options = TIES[code]
    plain = Plain(lab, f"{statement}\npause(); print('end')", **options)
    cgroup, known = plain.cgroup(), len(lab.ask("h1", "sojourn", "ps", "--all"))
    for check in (("--check",), ()):
        move = lab.ask("h1", "migrate", *check, plain.pid, "h2", user="user1", expect=3)
        assert {reason["code"] for reason in move["reasons"]} == {code}
        assert f"process {plain.pid} (python3)" in move["reasons"][0]["message"]
    assert (plain.cgroup(), len(lab.ask("h1", "sojourn", "ps", "--all"))) == (cgroup, known)
    output, status = plain.finish()
    assert (output.split()[-1], status) == ("end", 0)


def test_a_process_that_works_in_the_hosts_tmp_keeps_that_folder(lab):
    program = "os.mkdir('/tmp/plain'); os.chdir('/tmp/plain'); f = open('a', 'w'); pause(); f.write('a'); f.close()"
    plain = Plain(lab, f"{program}; print('end')")
    lab.move(lab.ask("h1", "migrate", plain.pid, "h2", user="user1")["task"], "h3")
    plain.finish()
    assert lab.sh("h1", "cat", "/tmp/plain/a").stdout == "a"


def test_the_pid_of_a_tasks_process_means_that_task(lab):
    job = lab.start("sleep", "654", user="user1")
    pid = lab.sh("h1", "pgrep", "-fx", "sleep 654").stdout.strip()
    assert lab.ask("h1", "migrate", pid, "h2", user="user1")["task"] == f"{job}.0"
    lab.sh("h1", "sojourn", "cancel", job)


@pytest.mark.parametrize("victim", ["destination", "source", "keeper"])
def test_a_move_that_fails_in_the_freeze_leaves_it_a_plain_process(fresh, victim):
    plain = Plain(fresh, "ballast = os.urandom(40 << 20); pause(); print('end')")
    cgroup = plain.cgroup()
    fresh.throttle("h2", "20mbit")
    fresh.begin("h1", "migrate", plain.pid, "h2", "--mode", "stop")
    until(lambda: "sojourn-adopting" in plain.cgroup(), "the freeze")
    if victim == "keeper":
        fresh.kill_keeper("h1", "")
        fresh.throttle("h2", "off")
    else:
        fresh.daemon(host := {"source": "h1", "destination": "h2"}[victim], "migrator", "kill")
        fresh.throttle("h2", "off")
        fresh.daemon(host, "migrator", "start")
    until(lambda: fresh.leftovers("h1") + fresh.leftovers("h2") == [], "all to be tidied away")
    assert (plain.cgroup(), fresh.ask("h1", "sojourn", "ps", "--all")) == (cgroup, [])
    assert plain.finish() == ("end\n", 0)


@pytest.mark.parametrize("deed", ["kill -TERM {}", "kill -KILL {}", "echo {} >$(dirname $PEN)/cgroup.procs"])
def test_what_is_done_to_it_in_the_freeze_is_not_lost_with_the_old_copy(fresh, deed):
    plain = Plain(fresh, "ballast = os.urandom(40 << 20); pause(); print('end')")
    fresh.throttle("h2", "20mbit")
    migrate = fresh.begin("h1", "migrate", plain.pid, "h2", "--mode", "stop")
    pen = until(lambda: re.search(r"0::/(.*sojourn-adopting.*)", plain.cgroup()), "the freeze")[1]
    fresh.sh("h1", "env", f"PEN={Cgroup(pen).folder()}", "sh", "-c", deed.format(plain.pid))
    fresh.throttle("h2", "off")
    assert migrate.wait(60) == 1
    assert fresh.ask("h1", "sojourn", "ps", "--all") == []
    if deed.startswith("echo"):
        assert plain.finish() == ("end\n", 0)
    else:
        plain.shell.wait(60)
        assert int(plain.out.with_suffix(".status").read_text()) == (143 if "TERM" in deed else 137)


def test_a_lock_on_a_file_that_stays_is_not_moved_onto_a_copy(lab):
    program = "import fcntl; open('/tmp/lock', 'w'); f = open('/tmp/lock'); fcntl.flock(f, 2); pause(); print('end')"
    plain = Plain(lab, program)
    assert (
        "locks /tmp/lock, which is not shared"
        in lab.sh("h1", "migrate", "--move-locks", plain.pid, "h2", expect=3).stderr
    )
    plain.finish()


def test_the_user_is_told_of_files_that_it_will_not_find(lab):
    plain = Plain(lab, "open('/var/tmp/a-partial-result', 'w'); pause(); print('end')")
    assert "/var/tmp/a-partial-result" in lab.sh("h1", "migrate", "--check", plain.pid, "h2").stderr
    plain.finish()
