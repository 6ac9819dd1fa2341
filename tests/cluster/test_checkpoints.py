"""Checkpoints, judged by the counter's own record: no gap, and no repeat."""

import pytest

from tests.cluster.churning import set_moves
from tests.cluster.lab import Counter, until

CHECKPOINTS = "/var/lib/sojourn/migrator/checkpoints"


def files(lab, host, job):
    return [name for name in lab.sh(host, "ls", "-A", CHECKPOINTS).stdout.split() if name.startswith((job, "."))]


def checkpoint(lab, job, *options):
    (saved,) = lab.ask("h1", "sojourn", "checkpoint", *options, job, user="user1")
    return saved


def restore(lab, job, *options, expect=0):
    return lab.sh("h1", "sojourn", "restore", *options, job, user="user1", expect=expect)


def test_stop_frees_the_host_and_restore_goes_on_anywhere(lab):
    counter = Counter(lab, 16, on="h2")
    waiting = lab.begin("h2", "sojourn", "wait", counter.job)
    for host in ("h1", "h1", "h3"):
        saved = checkpoint(lab, counter.job, "--stop")
        assert (lab.show(counter.job)["state"], len(saved["hosts"])) == ("checkpointed", 2)
        assert [pod for pod in lab.pods(saved["hosts"][0]) if pod.name.startswith(counter.job)] == []
        assert f"on {host}." in restore(lab, counter.job, "--on", host).stdout
        counter.goes_on()
    lab.move(counter.job, "h2")
    counter.finish()
    assert waiting.wait(60) == 7


def test_it_is_compressed_closed_to_users_and_pruned(lab):
    job = lab.start(
        "python3", "-c", "import time; b = b'ab' * (50 << 20); print('set', flush=True); time.sleep(600)", user="user1"
    )
    lab.await_output(job, "set")
    assert [checkpoint(lab, job)["number"] for _ in range(3)] == [1, 2, 3]
    kept = lab.show(job)["checkpoints"]
    assert [(saved["number"], saved["size_bytes"] < 30 << 20) for saved in kept] == [(2, True), (3, True)]
    until(lambda: [len(files(lab, host, job)) for host in ("h1", "h2", "h3")] == [2, 2, 0], "the oldest to go")
    assert set(lab.sh("h2", "sh", "-c", f"stat -c '%U %a' {CHECKPOINTS}/{job}*").stdout.splitlines()) == {"root 600"}
    lab.sh("h1", "sojourn", "cancel", job)


def test_private_files_and_libraries_come_back_after_a_reboot_and_an_upgrade(fresh):
    fresh.sh("h2", "cp", "/bin/sh", "/usr/local/bin/old")
    script = "echo kept >/tmp/f; echo set; until [ -e go ]; do sleep .05; done; cat /tmp/f"
    job = fresh.start("old", "-c", script, on="h2", user="user1")
    fresh.await_output(job, "set")
    checkpoint(fresh, job)
    fresh.sh("h2", "sh", "-c", "rm /usr/local/bin/old; cp /bin/true /usr/local/bin/old")
    fresh.crash("h2")
    until(lambda: fresh.show(job)["state"] == "unknown", "the silence")
    assert "cannot still be running" in restore(fresh, job, expect=3).stderr
    fresh.boot("h2")
    until(lambda: fresh.show(job)["state"] == "lost", "its host's word")
    restore(fresh, job, "--on", "h2")
    (fresh.shared / "go").touch()
    fresh.sh("h3", "sojourn", "wait", job)
    assert fresh.logs_of(job) == "set\nkept\n"


def test_the_other_copy_serves_while_the_host_is_down(fresh):
    counter = Counter(fresh, on="h2")
    checkpoint(fresh, counter.job, "--stop")
    fresh.crash("h2")
    restore(fresh, counter.job, "--on", "h1")
    fresh.boot("h2")
    until(lambda: fresh.leftovers("h2") == [], "h2 to drop its old record")
    fresh.move(counter.job, "h2")
    counter.finish()


@pytest.mark.parametrize("hosts", [("h2", "h3"), ("h3", "h3")])
def test_two_restores_at_once_start_one_copy(lab, hosts):
    counter = Counter(lab, 16)
    checkpoint(lab, counter.job, "--stop")
    rivals = [
        lab.begin(via, "sojourn", "restore", "--truncate", "--on", on, counter.job)
        for via, on in zip(("h2", "h3"), hosts, strict=True)
    ]
    assert sorted(rival.wait(60) for rival in rivals) == [0, 3]
    counter.finish()


def test_a_file_that_has_grown_is_refused_until_it_may_be_cut_back(lab):
    counter = Counter(lab)
    checkpoint(lab, counter.job)
    counter.goes_on()
    lab.sh("h1", "sojourn", "cancel", counter.job)
    lab.sh("h1", "touch", "a-later-result", user="user1")
    count = counter.count()
    (move,) = lab.ask("h1", "sojourn", "restore", counter.job, expect=3)
    assert ([reason["code"] for reason in move["reasons"]], counter.count()) == (["file-grown"], count)
    assert "a-later-result" in restore(lab, counter.job, "--truncate").stderr
    counter.finish()


def test_without_an_undo_log_a_file_that_the_job_may_have_written_since_is_refused(fresh):
    job = fresh.start("sh", "-c", "while :; do echo line >>closed; sleep .05; done", user="user1")
    checkpoint(fresh, job)
    size = until(lambda: (fresh.shared / "closed").stat().st_size, "a line")
    until(lambda: (fresh.shared / "closed").stat().st_size > size + 20, "more lines")
    fresh.sh("h1", "sojourn", "cancel", job)
    assert f"may have changed {fresh.shared}/closed" in restore(fresh, job, "--truncate", expect=3).stderr
    restore(fresh, job, "--changed-files", "keep")


def test_a_file_that_was_rewritten_is_refused(lab):
    job = lab.start("sh", "-c", "exec 3<>state; echo one >&3; echo set; exec sleep 600", user="user1")
    lab.await_output(job, "set")
    checkpoint(lab, job, "--stop")
    lab.sh("h1", "sh", "-c", "touch -r state stamp; echo two 1<>state; touch -r stamp state")
    assert "state, which on h2 is not as it was" in restore(lab, job, "--truncate", "--on", "h2", expect=3).stderr
    lab.sh("h1", "sh", "-c", "echo one 1<>state")
    restore(lab, job)
    checkpoint(lab, job, "--stop")
    lab.sh("h1", "sojourn", "cancel", job)
    lab.sh("h1", "sojourn", "wait", job, expect=143)


HARMS = {
    "its checksum is wrong": "printf damage | dd of=$1 bs=1 seek=5000 conv=notrunc",
    "is damaged": "truncate -s 3 $1",
    "cannot be opened": "rm $1",
    "is no checkpoint of Sojourn's": "cp /bin/sh $1",
    "is of format 5": r"printf '\5' | dd of=$1 bs=1 seek=5 conv=notrunc",
    "but another, of": "cp $2 $1",
}


@pytest.mark.parametrize("words", HARMS)
def test_a_damaged_or_foreign_checkpoint_is_refused_by_name_and_a_whole_copy_is_used(lab, words):
    counter, other = Counter(lab), lab.start("sleep", "600", user="user1")
    for job in (counter.job, other):
        checkpoint(lab, job, "--stop")
    path, foreign = (f"{CHECKPOINTS}/{files(lab, 'h1', job)[0]}" for job in (counter.job, other))
    lab.sh("h2", "cp", path, "/srv/whole")
    for host in ("h1", "h2"):
        lab.sh(host, "sh", "-c", HARMS[words], "-", path, foreign)
    errors = restore(lab, counter.job, "--on", "h1", expect=3).stderr
    assert (errors.count(path), errors.count(words)) == (2, 2)
    lab.sh("h2", "cp", "/srv/whole", path)
    restore(lab, counter.job, "--on", "h1")
    counter.finish()


def test_a_full_disk_leaves_the_task_running_and_the_last_checkpoint_whole(fresh):
    fresh.sh("h1", "mount", "-t", "tmpfs", "-o", "size=60m", "small", CHECKPOINTS)
    counter = Counter(fresh, 32)
    first = checkpoint(fresh, counter.job)
    fresh.sh("h1", "sh", "-c", f"cat /dev/zero >{CHECKPOINTS}/filler", expect=1)
    assert "No space left" in fresh.sh("h1", "sojourn", "checkpoint", "--stop", counter.job, expect=1).stderr
    counter.goes_on()
    assert len(files(fresh, "h1", counter.job)) == 1
    assert [saved["digest"] for saved in fresh.show(counter.job)["checkpoints"]] == [first["digest"]]
    fresh.sh("h1", "sojourn", "cancel", counter.job)
    fresh.crash("h2")
    restore(fresh, counter.job, "--truncate", "--on", "h3")
    counter.finish()


def test_a_migrator_that_dies_in_a_checkpoint_costs_nothing(fresh):
    set_moves(fresh, 'mode = "stop"', ["h2"])
    counter = Counter(fresh, 300, on="h2")
    command = fresh.begin("h1", "sojourn", "checkpoint", counter.job)
    until(lambda: any(pod.read("cgroup.freeze").strip() == "1" for pod in fresh.pods("h2")), "the freeze")
    fresh.daemon("h2", "migrator", "kill")
    counter.goes_on()
    fresh.daemon("h2", "migrator", "start")
    assert command.wait(60) in (1, 4)
    assert files(fresh, "h2", counter.job) == []
    counter.finish()


def test_a_timer_checkpoints_a_whole_job_and_follows_its_moves(lab):
    script = "echo set; until [ -e timer.go ]; do sleep .05; done; echo $SOJOURN_RANK"
    job = lab.start("sh", "-c", script, user="user1", options=("-n", "2", "--checkpoint-every", "2s"))
    numbers = lambda: [max([0, *(saved["number"] for saved in task["checkpoints"])]) for task in lab.show(job)["tasks"]]  # noqa: E731
    before = until(lambda: min(numbers()), "a checkpoint of both")
    until(lambda: lab.sh("h1", "migrate", f"{job}.0", "h3", expect=None).returncode == 0, "a gap for the move")
    until(lambda: min(numbers()) > before + 1, "more of them")
    lab.sh("h1", "sojourn", "cancel", "--now", job)
    assert restore(lab, job).stdout.count("goes on") == 2
    (lab.shared / "timer.go").touch()
    lab.sh("h1", "sojourn", "wait", job)
    assert sorted(lab.logs_of(job).split()) == ["0", "1", "set", "set"]


def test_what_could_not_move_is_not_checkpointed(lab):
    job = lab.start("sh", "-c", "exec 3</dev/fuse; echo set; exec sleep 600")
    lab.await_output(job, "set")
    assert "/dev/fuse" in lab.sh("h1", "sojourn", "checkpoint", job, expect=3).stderr
    lab.sh("h1", "sojourn", "cancel", job)
    assert "has no checkpoint" in lab.sh("h1", "sojourn", "restore", job, expect=3).stderr


def test_ranks_that_append_to_one_file_go_back_together(lab):
    script = "exec >>ranks; i=0; until [ -e ranks.go ]; do echo $SOJOURN_RANK $i; i=$((i + 1)); sleep .005; done"
    job, record = lab.start("sh", "-c", script, user="user1", options=("-n", "3")), lab.shared / "ranks"
    until(lambda: record.exists() and "2 9" in record.read_text(), "them to write")
    for command in (["checkpoint", "--stop"], ["restore"], ["checkpoint"], ["cancel"], ["restore", "--truncate"]):
        lab.sh("h1", "sojourn", *command, job, user="user1")
    (lab.shared / "ranks.go").touch()
    lab.sh("h1", "sojourn", "wait", job)
    for rank in "012":
        numbers = [int(line[2:]) for line in record.read_text().splitlines() if line[0] == rank]
        assert numbers == list(range(max(len(numbers), 1)))


def test_an_attached_run_follows_its_job_back_to_an_earlier_checkpoint(lab):
    script = "while read n; do t=$((t + n)); echo $t; done; echo total $t"
    client = lab.begin("h1", "sojourn", "run", "--name", "sums", "sh", "-c", script, user="user1", stdin=-1, bufsize=0)
    for number, then in ((1, ()), (2, None), (3, ("--stop",))):
        client.stdin.write(b"%d\n" % number)
        client.stdout.readline()
        if then is not None:
            checkpoint(lab, "sums", *then)
    restore(lab, "sums", "--checkpoint", "1")
    output, errors = client.communicate(b"4\n", 60)
    assert (output, client.returncode) == (b"3\n6\n10\ntotal 10\n", 0)
    assert b"has gone back to a checkpoint" in errors


def test_tasks_that_joined_after_the_checkpoint_do_not_count_after_the_restore(lab):
    script = "echo set; until [ -e join.go ]; do sleep .05; done; "
    script += "sojourn run -d sh -c 'until [ -e end.go ]; do sleep .05; done'"
    job = lab.start("sh", "-c", script, user="user1")
    lab.await_output(job, "set")
    checkpoint(lab, job)
    (lab.shared / "join.go").touch()
    lab.await_output(job, ".1")
    lab.sh("h1", "sojourn", "cancel", job)
    (lab.shared / "end.go").touch()
    restore(lab, job)
    lab.sh("h1", "sojourn", "wait", job)


def test_a_signal_to_the_run_of_a_checkpointed_job_is_not_swallowed(lab):
    client = lab.begin("h1", "sojourn", "run", "--name", "stopped", "sleep", "600", user="user1")
    checkpoint(lab, lab.await_name("stopped"), "--stop")
    client.terminate()
    assert (client.wait(60), b"has no process to signal" in client.stderr.read()) == (143, True)
