"""Whose files a task sees: the home's, the task's own and the present host's, through moves and checkpoints."""

import pytest

from tests.cluster.home_folders import mount_ext4
from tests.cluster.homes import HomeFolder, held_at, refusal

LOCKS = {
    "flock": "fcntl.flock(f, {}| fcntl.LOCK_NB)",
    "posix": "fcntl.lockf(f, {}| fcntl.LOCK_NB, 5, 10)",
    "ofd": "fcntl.fcntl(f, fcntl.F_OFD_SETLK, struct.pack('hhqqi', int({}== fcntl.LOCK_EX), 0, 0, 0, 0))",
}
EXCLUSIVE, SHARED = "fcntl.LOCK_EX ", "fcntl.LOCK_SH "


@pytest.fixture
def home(lab):
    return HomeFolder(lab)


def test_a_task_reads_and_writes_its_homes_files_and_not_the_visited_hosts(lab, home):
    lab.sh("h2", "sh", "-c", f"mkdir {home.path}; echo stale >{home.path}/input", user="user1")
    assert (
        home.sh("echo fresh >input; sojourn run --on h2 -- sh -c 'cat input; cp input copy'; cat copy") == "fresh\n" * 2
    )
    assert lab.sh("h2", "ls", home.path).stdout == "input\n"


def test_home_names_the_host_whose_files_count(lab, home):
    lab.sh("h2", "sh", "-c", f"mkdir {home.path}; echo second >{home.path}/input", user="user1")
    for host in ("h1", "h2", "h3"):
        assert home.sh(f"sojourn run --home h2 --on {host} -- cat input") == "second\n"
    assert "h9" in lab.sh("h1", "sojourn", "run", "--home", "h9", "true", expect=125).stderr


def test_a_task_that_is_started_inside_a_job_has_that_jobs_home(lab, home):
    assert home.sh("echo one >a; sojourn run --on h2 -- sojourn run --on h3 -- cp a b; cat b") == "one\n"
    inner = "sojourn", "run", "--on", "h2", "--", "sojourn", "run", "--home", "h3", "true"
    assert "has that job's home" in lab.sh("h1", *inner, expect=125).stderr


def test_a_task_that_is_started_inside_a_job_sees_all_of_the_jobs_working_folder_in_tmp(lab):
    script = "mkdir sub; echo top >x; sojourn run --on h2 -- sh -c 'cd sub; sojourn run --on h3 -- cat ../x'"
    assert HomeFolder(lab, "/tmp").sh(script) == "top\n"


def test_a_file_that_is_closed_during_the_moves_gets_every_line(lab):
    for host in ("h1", "h2", "h3"):
        lab.sh(host, "mkdir", "-pm1777", "/scratch")
    folder = HomeFolder(lab, "/scratch")
    job = folder.start(
        """
        for step in "abcd":
            with open("acc", "a") as file: print(step, file=file)
            pause(step)
        """,
        "h1",
    )
    for step, host in zip("abc", ("h2", "h3", "h1"), strict=True):
        lab.move(job.reach(step).id, host, user="user1")
        job.open_gate(step)
    job.finish("d")
    assert folder.sh("cat acc").split() == list("abcd")
    assert lab.sh("h2", "ls", "/scratch").stdout == ""


def test_a_folder_that_only_the_visited_host_has_is_not_there(lab, home):
    lab.sh("h3", "mkdir", "-m1777", "/only-h3")
    done = lab.sh("h1", "sojourn", "run", "--on", "h3", "--", "touch", "/only-h3/x", user="user1", expect=1)
    assert "No such file" in done.stderr


@pytest.mark.parametrize("parent", ["/tmp", "/var/tmp", "/opt/open"])
def test_a_working_folder_in_the_hosts_tmp_or_in_a_system_folder_stays_the_homes(lab, parent):
    lab.sh("h1", "mkdir", "-pm1777", parent)
    folder = HomeFolder(lab, parent)
    for host in ("h2", "h3") if parent == "/opt/open" else ():
        lab.sh(host, "mkdir", "-p", folder.path)
    job = folder.start(
        """
        file = open("out", "w"); open("/tmp/own", "w").write("own")
        pause("set")
        file.write(open("/tmp/own").read()); file.close(); os.remove("/tmp/own")
        """,
        "h2",
    )
    lab.move(job.reach("set").id, "h1", "h3", "h2", user="user1")
    job.finish("set")
    assert folder.sh("cat out; test ! -e /tmp/own") == "own"


@pytest.fixture(scope="module")
def disk(lab):
    """On a host's root, which is an overlay, `tail` polls instead of using inotify."""
    return mount_ext4(lab, "/disk", mib=32)


def test_a_file_that_is_followed_since_the_home_shows_the_tasks_own_lines(lab, disk):
    home = HomeFolder(lab, disk)
    script = "exec 3>>log; tail -f log & until [ -e go ]; do sleep 0.05; done; echo two >&3; wait"
    job = home.sh(f"echo one >log; sojourn run -d --on h1 -- sh -c '{script}'").strip()
    lab.await_output(job, "one")
    lab.move(job, "h2", "h3", "h1", "h2", user="user1")
    home.sh("touch go")
    lab.await_output(job, "two")
    lab.sh("h1", "sojourn", "cancel", job)


def test_a_task_that_watches_for_others_changes_stays_on_its_home(lab, disk):
    home = HomeFolder(lab, disk)
    job = home.sh("echo one >log; sojourn run -d --on h1 -- tail -f log").strip()
    lab.await_output(job, "one")
    assert f"{home.path}/log with inotify" in refusal(lab, job, "h2")["watch"]
    lab.sh("h1", "sojourn", "checkpoint", "--stop", job)
    assert "with inotify" in lab.sh("h1", "sojourn", "restore", "--on", "h2", job, expect=3).stderr
    lab.sh("h1", "sojourn", "restore", "--on", "h1", job)
    home.sh("echo two >>log")
    lab.await_output(job, "two")
    lab.sh("h1", "sojourn", "cancel", job)


def test_a_watch_that_is_set_during_a_move_keeps_the_task_at_home_too(lab, home):
    watch = "libc = ctypes.CDLL(None); libc.inotify_add_watch(libc.inotify_init(), b'.', 0x100)"
    job = home.start(f"import ctypes; pause('set'); {watch}; pause('watching')", "h1").reach("set")
    with held_at(lab, "h1", "prepared", "migrate", job.id, "h2", expect=3) as moving:
        job.open_gate("set")
        job.reach("watching")
    assert b"with inotify" in moving.communicate()[1]
    job.finish("watching")


def test_a_checkpoint_goes_on_with_the_homes_files_on_any_host(lab, home):
    job = home.start("file = open('log', 'a', 1); print(1, file=file); pause('set'); print(2, file=file)", "h2")
    job.reach("set")
    for host in ("h3", "h1", "h2"):
        lab.sh("h1", "sojourn", "checkpoint", "--stop", job.id)
        lab.sh("h1", "sojourn", "restore", "--on", host, job.id)
    lab.sh("h1", "sojourn", "checkpoint", "--stop", job.id)
    home.sh("mv log old; echo other >log")
    assert "not as it was" in lab.sh("h1", "sojourn", "restore", "--on", "h3", job.id, expect=None).stderr
    home.sh("mv old log")
    lab.sh("h1", "sojourn", "restore", "--on", "h3", job.id)
    job.finish("set")
    assert home.sh("cat log") == "1\n2\n"


def test_opening_a_file_shows_what_was_written_at_home_a_moment_before(lab, home):
    program = """
        for step in range(3):
            try: print(open("a").read(), os.stat("a").st_size)
            except FileNotFoundError: print("missing")
            while not os.path.exists(f"{gates}-{step}"): sys.stdout.flush(); os.path.exists("a")
        print(open("a").read())
    """
    job = home.start(program, "h2").reach("missing")
    for step, (change, seen) in enumerate((("printf one >a", "one"), ("printf two >a", "two"))):
        home.sh(change)
        job.open_gate(step)
        job.reach(seen)
    home.sh("printf three >b; mv b a")
    assert job.finish(2) == ["missing", "one", "3", "two", "3", "three"]


def test_a_working_folder_and_an_open_file_outlive_a_rename_at_home(lab, home):
    home.sh("mkdir -p a/sub/deep")
    program = """
        os.chdir("a"); file = open("x", "w"); pause("set")
        file.write("x"); file.close(); open("sub/deep/y", "w"); pause("written"); print(os.getcwd())
    """
    job = home.start(program, "h2").reach("set")
    home.sh("mv a/x a/z; mv a b")
    job.open_gate("set")
    lab.move(job.reach("written").id, "h3", "h1", user="user1")
    assert job.finish("written")[-1] == f"{home.path}/b"
    assert home.sh("cat b/z; ls b/sub/deep") == "xy\n"


def test_a_tree_can_be_deeper_than_a_path_is_long(home):
    program = "for _ in range(30): os.mkdir('d' * 200); os.chdir('d' * 200)\nopen('end', 'w')"
    home.start(program, "h2").finish()
    assert home.sh("find -name end -printf %d") == "31"


def test_a_write_that_fails_after_its_program_has_ended_is_no_success(lab, home):
    """The home's limit on the size of a file is one that the client cannot foresee."""
    program = "fd = os.open('big', os.O_WRONLY | os.O_CREAT); os.write(fd, bytes(2 << 20)); pause('set')\n"
    job = home.start(f"{program}os.write(fd, b'x'); os._exit(0)", "h2").reach("set")
    for pid in lab.sh("h1", "pgrep", "-u", "user1", "-n", "-f", "home.server").stdout.split():
        lab.sh(
            "h1", "setpriv", "--ruid=user1", "--rgid=user1", "--keep-groups", "prlimit", "--fsize=4096", f"--pid={pid}"
        )
    job.open_gate("set")
    assert "/big" in job.await_reason("home-write-failed")
    assert lab.show(job.id)["state"] == "lost"


def test_a_lock_on_a_folder_keeps_a_task_at_home(lab, home):
    job = home.start("fcntl.flock(os.open('.', os.O_RDONLY), fcntl.LOCK_SH); pause('set')", "h1").reach("set")
    assert "on the folder" in refusal(lab, job.id, "h2", "--move-locks")["shared-lock"]
    job.finish("set")


def test_roots_task_that_has_changed_the_top_folder_stays_at_home(lab):
    job = lab.start("sh", "-c", "mkdir /made-on-top; echo set; exec sleep 600")
    lab.await_output(job, "set")
    assert "/made-on-top" in lab.sh("h1", "migrate", job, "h2", expect=3).stderr
    lab.sh("h1", "sojourn", "cancel", job)


def test_the_homes_errors_are_the_tasks(lab, home):
    lab.sh("h1", "sh", "-c", f"mkdir {home.path}/small; mount -t tmpfs -o size=64k,mode=777 small {home.path}/small")
    program = """
        import errno
        def outcome(call, *arguments):
            try: call(*arguments)
            except OSError as error: print(errno.errorcode[error.errno])
        fd = os.open("small/a", os.O_WRONLY | os.O_CREAT)
        os.write(fd, bytes(64 << 10)); outcome(os.write, fd, b"x")
        outcome(os.rename, "small/a", "b"); outcome(os.rmdir, "/home/user1"); outcome(os.listdir, "/home/user2")
    """
    assert home.start(program, "h2").finish() == ["ENOSPC", "EXDEV", "EACCES", "EACCES"]


def rival_gets(home, way, mode):
    """Returns whether a program outside Sojourn gets the lock on the home."""
    program = f"import fcntl, struct; f = open('file', 'r+'); {LOCKS[way].format(mode)}"
    return home.sh(f'python3 -c "{program}" 2>/dev/null && echo yes || true') == "yes\n"


def start_holder(home, way, mode, on):
    program = f"f = open('file', 'w+'); {LOCKS[way].format(mode)}; pause('locked'); f.close(); pause('closed')"
    return home.start(program, on).reach("locked")


@pytest.mark.parametrize("way", LOCKS)
@pytest.mark.parametrize(("mode", "route"), [(EXCLUSIVE, ("h3", "h2", "h3")), (SHARED, ("h3", "h1", "h2"))])
def test_a_lock_keeps_the_homes_programs_out_and_does_not_lapse_in_a_move(lab, home, way, mode, route):
    job = start_holder(home, way, mode, "h2")
    waiting = LOCKS[way].format(EXCLUSIVE).replace("| fcntl.LOCK_NB", "").replace("SETLK", "SETLKW")
    program = f"import fcntl, struct; f = open('{home.path}/file', 'r+'); print(flush=True); {waiting}"
    rival = lab.begin("h1", "python3", "-c", program, user="user1")
    rival.stdout.readline()
    assert [move["reasons"] for move in lab.move(job.id, *route, user="user1")] == [[]] * 3
    assert rival.poll() is None
    job.open_gate("locked")
    assert rival.wait(60) == 0
    job.finish("closed")


@pytest.mark.parametrize("way", LOCKS)
def test_an_exclusive_lock_moves_to_or_from_the_home_only_if_the_user_accepts_a_lapse(lab, home, way):
    job = start_holder(home, way, EXCLUSIVE, "h1")
    for host in ("h2", "h1"):
        assert "--move-locks" in refusal(lab, job.id, host)["shared-lock"]
        assert lab.ask("h1", "migrate", "--move-locks", job.id, host)["reasons"] == []
        assert not rival_gets(home, way, SHARED)
    job.finish("locked", "closed")


def test_a_waiting_lock_survives_a_move_and_a_killed_tasks_lock_is_free(lab, home):
    holder = start_holder(home, "posix", EXCLUSIVE, "h2")
    waiter = home.start("f = open('file', 'r+'); print('asks', flush=True); fcntl.lockf(f, 2); print('got')", "h3")
    lab.move(waiter.reach("asks").id, "h2", "h1", "h3", user="user1")
    assert lab.logs_of(waiter.id) == "asks\n"
    lab.kill_keeper("h2", holder.id)
    assert waiter.finish() == ["asks", "got"]


def test_two_tasks_append_to_one_file_without_losing_a_line(home):
    program = (
        "pause('set')\nfor number in range(300):\n    with open('log', 'a') as file: file.write(f'{number:0997}\\n')"
    )
    jobs = [home.start(program, host).reach("set") for host in ("h2", "h3", "h1")]
    for job in jobs:
        job.open_gate("set")
    for job in jobs:
        job.finish()
    assert sorted(home.sh("cat log").splitlines()) == sorted(f"{number:0997}" for number in list(range(300)) * 3)


def test_files_local_is_the_present_hosts(own_lab, tmp_path):
    lab = own_lab.open(
        tmp_path, hosts=2, config='[balance]\nautomatic = false\n[files]\nlocal = ["/data", "/srv/sets"]\n'
    )
    for host in ("h1", "h2"):
        lab.sh(host, "sh", "-c", f"mkdir /data /srv/sets; echo {host} | tee /data/name /srv/sets/name /srv/name")
    reading = "sojourn", "run", "--on", "h2", "--", "cat", "/data/name", "/srv/sets/name", "/srv/name"
    assert lab.sh("h1", *reading, user="user1").stdout.split() == ["h2", "h2", "h1"]


def test_checking_a_move_does_not_look_up_a_deleted_files_name(lab, home):
    """The kernel shows a new file on FUSE as deleted if another process has looked its name up during its creation.

    The creator works through the task's mount but is no part of the task, so that pre-flight does not see its file.
    """
    creator = """if True:
        import glob, os, sys
        def is_tasks(link):
            try: return os.readlink(link) == sys.argv[1]
            except OSError: return False
        os.chdir(next(filter(is_tasks, glob.glob("/proc/[0-9]*/cwd"))))
        lost = 0
        print("begun", flush=True)
        while not os.path.exists("stop"):
            with open("name", "w") as new:
                lost += os.readlink(f"/proc/self/fd/{new.fileno()}").endswith(" (deleted)")
            os.unlink("name")
        print(lost)
    """
    holder = "exec 3>name; ln name other; rm name; echo set; exec sleep 600"
    job = home.sh(f"sojourn run --detach --on h2 -- sh -c '{holder}'").strip()
    lab.await_output(job, "set")
    creating = lab.begin("h2", "python3", "-c", creator, str(home.path), user="user1")
    assert creating.stdout.readline() == b"begun\n"
    for _ in range(12):
        assert "file-unlinked" in refusal(lab, job, "h3", "--check")
    home.sh("touch stop")
    assert creating.communicate(timeout=60)[0] == b"0\n"
    lab.sh("h1", "sojourn", "cancel", job)
