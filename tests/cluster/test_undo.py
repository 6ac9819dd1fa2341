"""What a user sees and chooses when a job's files go back, or cannot."""

import re

import pytest

from tests.cluster.crashes import CrashedJob
from tests.cluster.home_folders import mount_ext4
from tests.cluster.lab import BY_HAND, until

COUNT = "i=0; until [ -e {gate} ]; do i=$((i + 1)); echo {name}$i >>log; sleep .05; done; echo $i"
RARELY = ("--checkpoint-every", "1h")


def counting(lab, **options):
    job = CrashedJob(lab, "sh", "-c", COUNT.format(gate="go", name=""), **options)
    job.await_lines("log", 3)
    return job


def checkpoint_and_go_on(job):
    job.lab.sh("h1", "sojourn", "checkpoint", job.id, user="user1")
    job.await_lines("log", int(job.sh("wc -l <log")) + 3)


def restore(job, *options, expect=0):
    return job.lab.sh("h1", "sojourn", "restore", *options, job.id, user="user1", expect=expect)


def assert_undisturbed(job):
    job.sh("touch go")
    assert job.sh("cat log").split()[:1] == ["1"]
    count = int(job.finish())
    assert job.sh("cat log").split() == [str(number + 1) for number in range(count)]


def test_show_why_and_moves_tell_what_happened_in_order_and_the_cpu_time_survives(lab):
    spin = "python3 -c 'import time\nwhile time.process_time() < 1.5: pass'"
    script = f"echo 1 >>log; until [ -e spin ]; do sleep .05; done; [ -e go ] || {spin}; echo 2 >>log; "
    job = CrashedJob(lab, "sh", "-c", script + "until [ -e go ]; do sleep .05; done", on="h3", options=RARELY)
    job.await_lines("log", 1)
    lab.move(job.id, "h2", user="user1")
    lab.sh("h1", "sojourn", "checkpoint", job.id, user="user1")
    job.sh("touch spin")
    job.await_lines("log", 2)
    until(lambda: job.show()["cpu_seconds"] > 1.5, "the CPU time to be reported")
    job.sh("touch go.next")
    lab.crash("h2")
    until(lambda: "host-silent" in job.kinds(), "the silence")
    job.sh("mv go.next go")
    lab.boot("h2")
    job.finish()
    task = until(lambda: (task := job.show())["state"] == "exited" and task, "its end to be reported")
    kinds = ["started", "moved", "checkpointed", "host-silent", "host-lost", "files-put-back", "restored", "exited"]
    assert (job.kinds(), task["cpu_seconds"] > 1.5, job.sh("cat log")) == (kinds, True, "1\n2\n")
    for command in ("show", "why"):
        text = lab.sh("h1", "sojourn", command, job.id, user="user1").stdout
        assert f"restored from checkpoint 1 on {task['host']}." in text
    assert job.sh(f"cat {re.search(r'taken away is in (.*)[.]', text)[1]}{job.folder}/log") == "1\n2\n"
    assert re.search(rf"{job.id}.0 +checkpoint 1 +{task['host']} ", lab.sh("h1", "sojourn", "moves").stdout)
    assert "belongs to" in lab.sh("h1", "sojourn", "show", job.id, user="user2", expect=3).stderr


@pytest.mark.parametrize(("choice", "options"), [("keep", RARELY), ("undo", RARELY), ("keep", ())])
def test_of_two_jobs_that_append_to_one_log_the_crashed_one_is_held_until_its_user_chooses(lab, choice, options):
    job = counting(lab, options=options)
    if options:
        checkpoint_and_go_on(job)
    other = job.run("sh", "-c", COUNT.format(gate="other.go", name="other"), on="h3", options=())
    until(lambda: "other3" in job.sh("cat log"), "the other job to write")
    waiting = lab.begin("h1", "sojourn", "wait", job.id, user="user1", text=True)
    lab.crash("h2"), lab.boot("h2")
    assert f"Somebody else has also changed {job.folder}/log" in job.await_hold()["message"]
    assert f"{job.id}.0 is held: Somebody else" in waiting.stderr.readline()
    listing = lab.sh("h1", "sojourn", "ps", user="user1")
    assert ("HELD" in listing.stdout, f"{job.id}.0 is held" in listing.stderr) == (True, True)
    job.sh("touch other.go")
    lab.sh("h1", "sojourn", "wait", other)
    before = job.sh("cat log")
    restore(job, "--truncate", expect=3)
    assert job.sh("cat log") == before
    restore(job, "--changed-files", choice)
    if choice == "undo":
        assert_undisturbed(job)
    else:
        job.await_lines("log", before.count("\n") + 3)
        job.sh("touch go"), job.finish()
        assert job.sh("cat log").startswith(before)
    assert (waiting.wait(60), "held" in job.kinds()) == (0, True)


def test_a_manual_restore_asks_for_truncate_which_undoes_every_kind_of_change(lab):
    changes = "echo more >>a; echo new >b; mv c d; ln e f; rm g; mkdir h; chmod 600 i; mv j k; echo over 1<>k/l"
    script = f"echo set; until [ -e ../$0.go ]; do sleep .05; done; {changes}; echo changed; exec sleep 600"
    before = "mkdir j; for name in a b c e g i j/l; do echo was $name >$name; done"
    job = CrashedJob(lab, "sh", "-c", script, "manual", parent="/home/user1", options=RARELY, before=before)
    describe = f"python3 {lab.shared}/random_changes.py describe | cut -d' ' -f1,2,4-; stat -c '%i %y' a b c e g i j/l"
    lab.await_output(job.id, "set")
    lab.sh("h1", "sojourn", "checkpoint", job.id, user="user1")
    original = job.sh(f"{describe}; touch ../manual.go")
    lab.await_output(job.id, "changed")
    lab.sh("h1", "sojourn", "cancel", job.id)
    job.sh("rm ../manual.go")
    (move,) = lab.ask("h1", "sojourn", "restore", job.id, expect=3)
    assert ([reason["code"] for reason in move["reasons"]], job.sh("cat b")) == (["file-grown"], "new\n")
    assert "What was taken away is in /home/user1/.sojourn-undo-" in restore(job, "--truncate").stderr
    assert job.sh(describe) == original
    lab.sh("h1", "sojourn", "cancel", job.id)


def test_once_the_files_have_gone_further_back_a_later_checkpoint_is_gone(lab):
    job = counting(lab, options=RARELY)
    checkpoint_and_go_on(job), checkpoint_and_go_on(job)
    lab.sh("h1", "sojourn", "cancel", job.id)
    restore(job, "--truncate", "--checkpoint", "1")
    assert [one["number"] for one in job.show()["checkpoints"]] == [1]
    job.crash()
    assert_undisturbed(job)


LISTER = """
import os, time
def pause(name):
    print(name, flush=True)
    while not os.path.exists(f"../{name}-{os.path.basename(os.getcwd())}"): time.sleep(0.02)
listing = os.scandir("in"); names = [next(listing).name]
pause("listing")
for name in sorted(os.listdir("in"))[:2]: os.rename(f"in/{name}", f"out/{name}")
pause("moved")
print(len(names), len(list(listing)))
"""


@pytest.mark.parametrize(("count", "is_held"), [(3, False), (3000, True)])
def test_a_listing_that_is_half_read_goes_on_as_it_would_have_or_the_job_is_held(lab, count, is_held):
    """A host's own disk is a tmpfs, where a file that is put back gets a new place in its folder's listing."""
    before = f"mkdir in out; cd in; seq {count} | xargs touch"
    job = CrashedJob(lab, "python3", "-c", LISTER, parent="/home/user1", options=RARELY, before=before)
    lab.await_output(job.id, "listing")
    lab.sh("h1", "sojourn", "checkpoint", job.id, user="user1")
    job.sh("touch ../listing-${PWD##*/}")
    lab.await_output(job.id, "moved")
    lab.crash("h2"), lab.boot("h2")
    if is_held:
        assert f"has half read the folder {job.folder}/in" in job.await_hold()["message"]
        lab.sh("h1", "sojourn", "cancel", job.id)
    else:
        job.await_restart(0)
        job.sh("touch ../moved-${PWD##*/}")
        assert job.finish().split()[-2:] == ["1", "2"]


def test_a_job_on_a_share_goes_on_while_its_home_stays_off(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, config=BY_HAND + '[jobs]\nrestart_after = "5s"\n')
    job = counting(lab, home="h2", options=RARELY)
    checkpoint_and_go_on(job)
    lab.crash("h2")
    assert job.await_restart(0)["host"] != "h2"
    job.home = "h1"
    assert_undisturbed(job)


def test_past_the_limit_the_job_is_held_with_the_files_name(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, hosts=2, config=BY_HAND + '[jobs]\nundo_limit = "1MiB"\n')
    script = "[ -e log ] || : >large; echo ran >>log; until [ -e go ]; do sleep .05; done"
    job = CrashedJob(lab, "sh", "-c", script, before="head -c 2M /dev/urandom >large")
    job.await_lines("log", 1)
    lab.crash("h2"), lab.boot("h2")
    assert f"With {job.folder}/large, it passed jobs.undo_limit" in job.await_hold()["message"]
    assert "starts again from its beginning" in restore(job, "--changed-files", "keep").stdout
    job.await_lines("log", 2)


def test_a_change_in_a_system_folder_holds_the_job(fresh):
    fresh.sh("h2", "install", "-d", "-o", "user1", "/var/results")
    job = CrashedJob(fresh, "sh", "-c", "echo ran >>/var/results/log; exec sleep 600")
    until(lambda: "are not in its undo log" in fresh.log_of("h1", "balancer"), "the report")
    fresh.crash("h2"), fresh.boot("h2")
    assert "It has changed /var/results/log on h2" in job.await_hold()["message"]


def test_a_job_that_frees_room_on_a_full_disk_gets_it(fresh):
    disk = mount_ext4(fresh, "/data", mib=64)
    script = "rm first; head -c 35M /dev/zero >second && stat -c %s second"
    job = CrashedJob(fresh, "sh", "-c", script, parent=disk, before="head -c 35M /dev/zero >first")
    assert job.finish() == f"{35 << 20}\n"
    until(lambda: ".sojourn-undo" not in job.sh("ls -A .."), "the log to go")


def test_the_balancer_remembers_the_log_and_the_events_through_a_restart(fresh):
    job = counting(fresh, parent="/home/user1", options=RARELY)
    checkpoint_and_go_on(job)
    fresh.daemon("h1", "balancer", "kill")
    checkpoint_and_go_on(job)
    fresh.daemon("h1", "balancer", "start")
    until(lambda: len(job.show()["checkpoints"]) == 2 and job.show()["state"] == "running", "the balancer")
    job.crash()
    assert_undisturbed(job)
    assert job.kinds()[:2] == ["started", "checkpointed"]
