"""A task's own folders: the identity of their files, walkers, the size limit, a full disk, scratch and `sojourn cp`."""

import os
import secrets
import shlex
import signal
from pathlib import Path

import pytest

from sojourn.system.procfs import read
from sojourn.text import MIB
from tests.cluster.churning import frozen_bytes
from tests.cluster.faults.host import Host
from tests.cluster.home_folders import refusals
from tests.cluster.homes import HomeFolder
from tests.cluster.invisible.harness import WAYS, Task, assert_unnoticed, checkpoints, programs
from tests.cluster.lab import BY_HAND, until
from tests.cluster.sharing import configure

USER = "user1"


class Script:
    """A shell script of user1's, which prints `paused` and waits at each `pause`."""

    def __init__(self, lab, text, on="h1"):
        self._lab, self._name, self._pauses = lab, secrets.token_hex(4), 0
        pause = f"n=0; pause() {{ n=$((n+1)); echo paused $n; until [ -e {lab.shared}/{self._name}.$n ]; do sleep .05; done; }}"  # noqa: E501
        self.job = lab.start("sh", "-c", f"{pause}\n{text}", on=on, user=USER)
        self.await_pause()

    def await_pause(self):
        self._pauses += 1
        self._lab.await_output(self.job, f"paused {self._pauses}")

    def go_on(self):
        (self._lab.shared / f"{self._name}.{self._pauses}").touch()

    def finish(self):
        """Return the lines that the script has printed itself."""
        self.go_on()
        self._lab.sh("h1", "sojourn", "wait", self.job)
        return [line for line in self._lab.logs_of(self.job).splitlines() if not line.startswith("paused")]


def at_home(lab, script, host="h3", user=USER, **options):
    """Run a script in a new folder of the user's home, which only that host has."""
    return lab.sh(host, "sh", "-ec", f'cd "$(mktemp -d -p ~)"; {script}', user=user, **options)


@pytest.mark.parametrize("way", WAYS)
def test_files_keep_their_identity(lab, way):
    assert_unnoticed(lab, programs("own_folders"), way)


def test_files_that_change_all_the_time_arrive_intact(lab):
    job = lab.start("python3", "scribbler.py", "scribbles", user=USER)
    lab.await_output(job, "ready")
    lab.move(job, *("h2", "h3", "h1") * 2, user=USER)
    for command in (("checkpoint", "--stop"), ("restore", "--on", "h2")):
        lab.sh("h1", "sojourn", *command, job, user=USER)
    (lab.shared / "scribbles.stop").touch()
    lab.sh("h1", "sojourn", "wait", job)
    assert lab.logs_of(job) == "ready\nintact\n"


def test_files_are_sent_before_the_freeze(lab):
    script = Script(lab, "head -c 40M /dev/urandom >/tmp/big; cksum /tmp/big; pause; cksum /tmp/big")
    move = lab.ask("h1", "migrate", script.job, "h2", "--mode", "stop")
    assert move["bytes_sent"] > 40 * MIB > 10 * frozen_bytes(move)
    before, after = script.finish()
    assert before == after


def test_a_walker_is_waited_for_if_the_device_number_must_change(lab):
    """The testbed's hosts share a kernel, on which the source still has the number."""
    task = Task(lab, programs("own_folders_walked"))
    move = task.migrate("h2", expect=3)
    assert move["freeze_seconds"] is None
    assert "(find) is walking a tree" in move["reasons"][0]["message"]
    task.finish()


def test_a_walker_goes_on_from_a_checkpoint_under_the_same_device_number(lab):
    assert_unnoticed(lab, programs("own_folders_walked"), checkpoints)


def test_a_walker_on_a_share_is_waited_for_whatever_its_name(lab):
    (lab.shared / "tree/a/b").mkdir(parents=True)
    walk = "import os, sys; walk = os.fwalk('tree'); next(walk), next(walk); print(flush=True); sys.stdin.read()"
    script = Script(
        lab, f"mkfifo /tmp/f; python3 -c {shlex.quote(walk)} </tmp/f | (exec 3>/tmp/f; read x; pause); n=1; pause"
    )
    assert "(python3) is walking a tree" in lab.sh("h1", "sojourn", "checkpoint", script.job, expect=3).stderr
    moving = lab.begin("h1", "migrate", script.job, "h2")
    until(lambda: lab.pods("h2") and lab.keeper_pid("h2", script.job), "the move to begin")
    script.go_on()
    assert moving.wait(60) == 0, moving.communicate()
    script.await_pause()
    script.finish()


def test_a_walker_that_keeps_no_folder_open_is_waited_for(lab):
    """A move from its home changes the device number of the tree."""
    program = """
        for number in range(400): os.makedirs(f"tree/{number // 4}/{number % 4}")
        pause("set")
        devices = set()
        for folder, _, _ in os.walk("tree"):
            devices.add(os.lstat(folder).st_dev); time.sleep(0.008)
            if folder == "tree": print("walking", flush=True)
        print(len(devices)); pause("done")
    """
    job = HomeFolder(lab).start(program, "h1").reach("set")
    job.open_gate("set")
    job.reach("walking")
    until(lambda: not refusals(lab, job.id, "h2"), "it to move")
    assert job.finish("done")[2] == "1"


def test_a_program_that_lists_one_folder_after_another_for_ever_still_moves(lab):
    program = "pause('set')\nfor n in range(10**6): os.mkdir(f'{n}'); os.listdir(f'{n}'); time.sleep(0.05)"
    job = HomeFolder(lab).start(program, "h1").reach("set")
    job.open_gate("set")
    until(lambda: not refusals(lab, job.id, "h2"), "it to move")
    lab.sh("h1", "sojourn", "cancel", job.id)


def test_the_folders_allow_no_set_id_programs_or_devices_after_a_move(lab):
    script = Script(lab, "pause; for f in /tmp /var/tmp /dev/shm; do findmnt -no FSTYPE,OPTIONS $f | tail -1; done")
    lab.move(script.job, "h2")
    assert [line.split()[0] for line in script.finish() if ",nosuid,nodev," in line] == ["ext4"] * 3


def test_a_killed_keeper_leaves_no_loop_device_and_its_files_can_be_fetched(lab):
    script = Script(lab, "echo saved >/tmp/note; sync -f /tmp; stat -c %Hd:%Ld /tmp; pause")
    device = Path("/sys/dev/block", lab.logs_of(script.job).split()[0])
    assert script.job in read(f"{device}/loop/backing_file")
    lab.kill_keeper("h1", script.job)
    until(lambda: not device.exists(), "the loop device to go", seconds=90)
    assert at_home(lab, f"sojourn cp {script.job}:/tmp/note .; cat note").stdout == "saved\n"


TREE = """
    mkdir -p /tmp/out/deep /tmp/out/many; cd /tmp/out; seq 500000 >deep/numbers; : >empty; ln -s /etc/shadow link
    echo start >sparse; truncate -s 64M sparse; echo odd >'a b:
    c'; printf '#!/bin/sh\\n' >run; chmod 4755 run; touch -d @1000000000.5 run; (cd many; seq 450 | xargs touch)
"""
DESCRIBE = "find . -type f -exec cksum {} + | sort | cksum; find . -printf '%p %y %l %T@\\n' -o -type l | grep -v ' l ' | sort | cksum"  # noqa: E501


def test_cp_fetches_from_a_live_task_and_from_an_ended_one(lab):
    script = Script(lab, f"{TREE}\n{DESCRIBE}; pause", on="h2")
    wanted = lab.logs_of(script.job).splitlines()[:2]
    fetch = f"sojourn cp {script.job}:/tmp/out .; cd out; {DESCRIBE}; readlink link; stat -c '%U %a' run; du -m sparse"
    assert at_home(lab, f"umask 022; {fetch}").stdout.splitlines() == [*wanted, "/etc/shadow", "user1 755", "1\tsparse"]
    lab.move(script.job, "h1")
    script.finish()
    for host in ("h1", "h3"):
        assert at_home(lab, fetch, host).stdout.splitlines()[:2] == wanted
    piped = at_home(lab, f"sojourn cp {script.job}:/tmp/out/sparse /dev/stdout | wc -c").stdout
    assert piped == f"{64 * MIB}\n"


def test_cp_gives_nobody_a_right(lab):
    script = Script(lab, "cd /tmp; echo mine >open; echo x >closed; chmod 0 closed; ln -s /etc abs; ln -s .. up; pause")

    def refusal(path, target=".", user=USER, expect=1):
        return at_home(lab, f"sojourn cp {script.job}:{path} {target}", user=user, expect=expect).stderr

    for end in (lambda: None, script.finish):
        end()
        assert "belongs to user1" in refusal("/tmp/open", user="user2", expect=3)
        assert "Permission denied" in refusal("/tmp/closed")
        assert "Permission denied" in refusal("/tmp/open", "/etc/planted")
        assert "leads out" in refusal("/tmp/abs/hostname")
        assert "leads out" in refusal("/tmp/up/var-tmp")
        assert "not in the own folders" in refusal("/tmp/../etc/hostname", expect=2)
        assert "No such file" in refusal("/tmp/missing")
        assert "1 of its files could not be fetched" in refusal("/tmp")
        assert at_home(lab, f"sojourn cp {script.job}:/tmp/closed .; cat closed", user=None).stdout == "x\n"


def test_run_says_how_to_fetch_what_a_task_has_left(lab):
    def said(script):
        return lab.sh("h1", "sojourn", "run", "--on", "h2", "--", "sh", "-c", script, user=USER).stderr

    assert said("mkdir /tmp/empty; echo x >/tmp/gone; rm /tmp/gone") == ""
    command = said("mkdir /var/tmp/d; echo result >/var/tmp/d/file").partition("To fetch them: ")[2].strip()
    assert at_home(lab, f"{command}; cat DEST/d/file").stdout == "result\n"


def test_scratch_folders_are_the_tasks_own_and_count_towards_the_limit(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, config=f'{BY_HAND}[files]\nscratch = ["/scratch"]\nsize_limit = "64MiB"\n')
    lab.sh("h2", "sh", "-c", "mkdir -p /scratch; echo host >/scratch/log")
    script = Script(
        lab,
        """
        cd /scratch; exec 3>>log; echo one >&3; stat -c '%i %z' log; head -c 30M /dev/urandom >/tmp/half; pause
        stat -c '%i %z' log; echo two >&3; cat log; cat /dev/zero 2>&1 >full; du -m full | cut -f1; pause
        rm /tmp/half; echo three >&3
        """,
    )
    lab.move(script.job, "h3", "h2")
    script.go_on()
    script.await_pause()
    lab.move(script.job, "h1")
    before, after, one, two, error, full_mib = script.finish()
    assert (before, one, two) == (after, "one", "two")
    assert "No space left on device" in error
    assert 16 < int(full_mib) <= 34
    assert lab.sh("h2", "cat", "/scratch/log").stdout == "host\n"
    assert at_home(lab, f"sojourn cp {script.job}:/scratch/log .; cat log").stdout == "one\ntwo\nthree\n"


def test_a_host_applies_its_own_limit_and_a_nearly_full_task_still_moves(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, config=f'{BY_HAND}[files]\nsize_limit = "128MiB"\n')
    configure(lab, '[files]\nsize_limit = "64MiB"', ["h3"])
    until(lambda: "read again" in lab.log_of("h3", "migrator"), "h3 to read its new limit")
    script = Script(
        lab,
        """
        exec 3<>/tmp/deleted; rm /tmp/deleted; head -c 100M /dev/urandom >&3; cksum </dev/fd/3; pause
        cksum </dev/fd/3; exec 3>&-; sync -f /tmp; pause
        cat /dev/zero >/tmp/full 2>&-; du -m /tmp/full | cut -f1
        """,
    )
    assert "files.size_limit is 64" in lab.sh("h1", "migrate", script.job, "h3", expect=3).stderr
    lab.move(script.job, "h2", "h1")
    script.go_on()
    script.await_pause()
    lab.move(script.job, "h3")
    before, after, full_mib = script.finish()
    assert before == after
    assert 48 < int(full_mib) <= 65


def test_a_working_folder_in_the_hosts_tmp_is_not_the_tasks_own(lab):
    script = "sojourn run --on h1 --name bound -- sh -c 'echo there >file'; cat file; sojourn cp bound:$PWD/file ~"
    done = lab.sh("h1", "sh", "-c", f'cd "$(mktemp -d)"; {script}', user=USER, expect=2)
    assert done.stdout == "there\n"
    assert "has left files" not in done.stderr
    assert "not in the own folders" in done.stderr


def test_a_task_that_would_fill_its_hosts_disk_gets_enospc_and_loses_nothing(fresh):
    Host(fresh, "h1", disk_mib=96)
    script = Script(fresh, "cat /dev/urandom 2>&1 >/tmp/full; sync -f /tmp; cksum /tmp/full; pause; cksum /tmp/full")
    fresh.move(script.job, "h2")
    error, before, after = script.finish()
    assert "No space left on device" in error
    assert before == after
    assert int(before.split()[1]) > 16 * MIB


def test_a_task_whose_files_the_disk_had_no_room_for_is_lost_with_the_cause(fresh):
    """The disk fills while the migrator is stopped, and so cannot lower the task's allowance."""
    host = Host(fresh, "h1", disk_mib=96)
    script = Script(fresh, "pause; head -c 16M /dev/urandom >/tmp/data; sync -f /tmp; : >written; pause")
    os.kill(migrator := fresh.daemon_pid("h1", "migrator"), signal.SIGSTOP)
    host.fill()
    script.go_on()
    until((fresh.shared / "written").exists, "the task to write")
    host.make_room()
    os.kill(migrator, signal.SIGCONT)
    assert "own folders have lost data" in fresh.sh("h1", "sojourn", "wait", script.job, expect=None).stderr
    assert "lost data" in at_home(fresh, f"sojourn cp {script.job}:/tmp/data .", expect=3).stderr
