"""A task is copied while it runs, and only what it has changed since travels in the freeze."""

import json
import os
import re
import secrets
import subprocess
from pathlib import Path

import pytest

from sojourn.text import MIB
from tests.cluster.churning import frozen_bytes, set_moves
from tests.cluster.faults.host import Host
from tests.cluster.faults.pausing import paused_at
from tests.cluster.lab import Counter, bytes_in, until


class Hoarder:
    def __init__(self, lab, kind, mib):
        self._lab, name = lab, f"h{secrets.token_hex(4)}"
        run = ("sojourn", "run", "--on", "h1", "--name", name, "python3", "hoarder.py", kind, str(mib))
        self._run = lab.begin("h1", *run, user="user1", stdin=subprocess.PIPE, bufsize=0)
        assert self._run.stdout.readline() == b"ready\n"
        self.job = lab.await_name(name)

    def echoes(self, answer=b"hello\n"):
        self._run.stdin.write(b"hello\n")
        return self._run.stdout.readline() == answer

    def proc(self, host, file):
        (pod,) = [pod for pod in self._lab.pods(host) if pod.name.startswith(self.job)]
        (pid,) = [pid for pid in pod.processes() if Path(f"/proc/{pid}/comm").read_text() == "python3\n"]
        return Path(f"/proc/{pid}/{file}")

    def is_watched(self):
        return " uw " in self.proc("h1", "smaps").read_text()

    def huge_mib(self, host):
        return int(re.search(r"AnonHugePages: +(\d+)", self.proc(host, "smaps_rollup").read_text())[1]) >> 10

    def finish(self):
        assert self._run.communicate(b"", timeout=60)[0] == b"intact\n"


@pytest.fixture
def slow_link(lab):
    yield lambda rate: lab.throttle("h2", rate)
    lab.throttle("h2", "off")


def begin_move(lab, task, *options):
    return lab.begin("h1", "migrate", "--json", task.job, "h2", *options)


def outcome(moving):
    return json.loads(moving.communicate(timeout=120)[0])


@pytest.mark.parametrize("kind", ["plain", "seccomp"])
def test_a_large_task_is_precopied_and_takes_input_meanwhile(lab, slow_link, kind):
    task = Hoarder(lab, kind, 64)
    foreseen = lab.ask("h1", "migrate", "--check", task.job, "h2")
    assert foreseen["mode"] == "pre-copy"
    assert 0 < foreseen["predicted_freeze_seconds"] < foreseen["predicted_total_seconds"]
    slow_link("20mbit")
    moving = begin_move(lab, task)
    until(lambda: lab.stored_bytes("h2", task.job) > MIB, "pages to arrive")
    assert task.echoes()
    assert (lab.show(task.job)["holds"], task.is_watched()) == ([], kind == "plain")
    slow_link("off")
    move = outcome(moving)
    assert move["bytes_sent"] > 64 * MIB > 8 * frozen_bytes(move)
    assert sum(phase["bytes_sent"] for phase in move["phases"]) == move["bytes_sent"]
    frozen_seconds = sum(phase["seconds"] for phase in move["phases"] if phase["frozen"])
    assert frozen_seconds == pytest.approx(move["freeze_seconds"], abs=0.002)
    said = lab.sh("h1", "migrate", task.job, "h3", "--mode", "stop").stdout
    assert re.search(r"send the rest .* \d\d\.\d MiB  frozen", said)
    assert "round 1" not in said
    task.finish()


def test_private_files_are_precopied_too_and_may_change_meanwhile(lab, slow_link):
    task = Hoarder(lab, "files", 24)
    slow_link("20mbit")
    moving = begin_move(lab, task, "--mode", "pre-copy")
    pods = Host(lab, "h2", disk_mib=None).path("/var/lib/sojourn/migrator/pods")
    until(lambda: sum(map(bytes_in, pods.glob(f"{task.job}*/own-folders"))) > 4 * MIB, "files to arrive")
    assert task.echoes()
    slow_link("off")
    move = outcome(moving)
    assert move["bytes_sent"] > 48 * MIB > 6 * frozen_bytes(move)
    task.finish()


def test_a_task_may_become_another_program_meanwhile(lab, slow_link):
    task = Hoarder(lab, "turncoat", 64)
    slow_link("20mbit")
    moving = begin_move(lab, task, "--audit")
    until(lambda: lab.stored_bytes("h2", task.job) > MIB, "pages to arrive")
    assert task.echoes(b"ready\n")
    slow_link("off")
    assert frozen_bytes(outcome(moving)) < 8 * MIB
    task.finish()


def test_other_traffic_does_not_queue_behind_pages(lab, slow_link):
    task = Hoarder(lab, "plain", 64)
    slow_link("40mbit")
    moving = begin_move(lab, task)
    until(lambda: lab.stored_bytes("h2", task.job) > 4 * MIB, "pages to arrive")
    stream = lab.sh("h1", "ss", "-tnio", "--tos", "dport", "=", "7424").stdout
    slow_link("off")
    assert "tos:0x4" in stream
    assert int(re.search(r"snd_wnd:(\d+)", stream)[1]) <= 64 << 10  # the link's queue would take four times that
    assert outcome(moving)["outcome"] == "moved"
    task.finish()


def test_a_plain_process_is_precopied(lab):
    start = "nohup python3 counter.py plain 48 >plain.out 2>&1 </dev/null & echo $!"
    pid = lab.sh("h1", "sh", "-c", start, user="user1").stdout.strip()
    until((lab.shared / "plain").exists, "it to begin")
    move = lab.ask("h1", "migrate", pid, "h2", "--audit", user="user1")
    assert move["bytes_sent"] > 48 * MIB > 8 * frozen_bytes(move)
    (lab.shared / "plain.stop").touch()
    lab.sh("h1", "sojourn", "wait", move["task"], expect=7)
    assert (lab.shared / "plain.out").read_text().endswith("ballast intact\n")


def test_a_rollback_leaves_no_trace_and_a_move_gives_huge_pages_back(lab, slow_link):
    def snapshot():
        flags = re.findall(r"VmFlags:.*", task.proc("h1", "smaps").read_text())
        return {flag for line in flags for flag in line.split()}, os.listdir(task.proc("h1", "fd"))

    task = Hoarder(lab, "huge", 32)
    before, huge_mib = snapshot(), task.huge_mib("h1")
    assert huge_mib >= 16, "this machine gives no huge pages"
    slow_link("20mbit")
    moving = begin_move(lab, task)
    until(lambda: lab.stored_bytes("h2", task.job) > MIB, "pages to arrive")
    assert task.is_watched()
    for action in ("kill", "start"):
        lab.daemon("h2", "migrator", action)
    slow_link("off")
    assert outcome(moving)["outcome"] == "rolled-back"
    until(lambda: snapshot() == before and task.huge_mib("h1") >= huge_mib, "it to be as it was")
    lab.move(task.job, "h3")
    until(lambda: task.huge_mib("h3") >= huge_mib, "it to have its huge pages")
    task.finish()


def test_a_task_that_outruns_the_link_is_slowed_and_a_budget_is_kept(lab, slow_link):
    task = Hoarder(lab, "restless", 12)
    slow_link("200mbit")
    for check in (["--check"], []):
        refused = lab.ask("h1", "migrate", task.job, "h2", "--max-freeze", "200ms", *check, expect=3)
        assert [reason["code"] for reason in refused["reasons"]] == ["max-freeze"]
        assert (refused["freeze_seconds"], refused["predicted_freeze_seconds"] > 0.2) == (None, True)
    assert "--max-freeze" in lab.sh("h1", "migrate", task.job, "--max-freeze", "soon", expect=2).stderr
    move = lab.ask("h1", "migrate", task.job, "h2", "--mode", "pre-copy")
    speeds = [int(speed) for phase in move["phases"] for speed in re.findall(r"(\d+)% speed", phase["name"])]
    assert (speeds[0], min(speeds)) == (50, 25)
    task.finish()


@pytest.mark.parametrize("step", ["written", "ready"])
def test_a_freeze_that_overruns_its_budget_is_rolled_back(lab, step):
    task, sides = (
        Counter(lab),
        {"source": Host(lab, "h1", disk_mib=None), "destination": Host(lab, "h2", disk_mib=None)},
    )
    with paused_at(step, sides, task.job, lambda: begin_move(lab, task, "--max-freeze", "5s")) as moving:
        if step == "written":  # The keeper waits there, so the rollback has to wait too.
            until(lambda: lab.show(task.job)["step"] == "over", "the move to be given up")
        else:
            until(lambda: moving.poll() is not None, "the move to be given up")
    move = outcome(moving)
    assert (move["outcome"], [reason["code"] for reason in move["reasons"]]) == ("rolled-back", ["max-freeze"])
    assert moving.returncode == 1
    task.finish()


def test_a_file_that_is_opened_after_the_check_is_compared_too(lab):
    name = f"late-{secrets.token_hex(4)}"
    script = f"echo ready; until [ -e {name} ]; do sleep 0.05; done; exec 3</opt/{name}; echo open; sleep inf"
    lab.sh("h1", "mkdir", f"/opt/{name}")  # A folder cannot travel with the task.
    job = lab.start("sh", "-c", script, user="user1")
    lab.await_output(job, "ready")
    begin = lambda: lab.begin("h1", "migrate", "--json", job, "h2")  # noqa: E731
    with paused_at("prepared", {"source": Host(lab, "h1", disk_mib=None)}, job, begin) as moving:
        (lab.shared / name).touch()
        lab.await_output(job, "open")
    move = outcome(moving)
    assert (move["outcome"], [reason["code"] for reason in move["reasons"]]) == ("refused", ["file-missing"])
    lab.sh("h1", "sojourn", "cancel", "--now", job)


def test_shared_memory_is_precopied_however_it_is_written(lab):
    name = f"sharer-{secrets.token_hex(4)}"
    job = lab.start("python3", "sharer.py", name, user="user1")
    lab.await_output(job, "ready")
    lab.ask("h1", "migrate", job, "h3", "--mode", "stop")
    for host, options in (("h2", ["--audit"]), ("h1", []), ("h2", [])):
        move = lab.ask("h1", "migrate", job, host, "--mode", "pre-copy", *options)
        assert move["bytes_sent"] - frozen_bytes(move) > 170 * MIB > 5 * frozen_bytes(move)
        (pod,) = [pod for pod in lab.pods(host) if pod.name.startswith(job)]
        assert pod.memory_use()[1] > 85 * MIB  # It still counts towards the task's limit.
    (lab.shared / f"{name}.stop").touch()
    lab.sh("h1", "sojourn", "wait", job)
    assert lab.logs_of(job) == "ready\nintact\n"


def test_zeros_are_skipped_and_a_capped_stream_is_compressed(lab):
    zeros, text, noise = (Hoarder(lab, kind, mib) for kind, mib in (("zeros", 64), ("text", 64), ("plain", 8)))
    assert lab.ask("h1", "migrate", zeros.job, "h2", "--mode", "stop")["bytes_sent"] < 16 * MIB
    set_moves(lab, 'bandwidth = "8MiB"', ["h1"])
    assert lab.ask("h1", "migrate", text.job, "h2", "--mode", "stop")["bytes_sent"] < 16 * MIB
    move = lab.ask("h1", "migrate", noise.job, "h2", "--mode", "stop")
    assert move["total_seconds"] > move["bytes_sent"] / (8 * MIB) > 1
    set_moves(lab, "", ["h1"])
    for task in (zeros, text, noise):
        task.finish()


def test_processes_that_share_pages_still_do_under_a_memory_limit(lab):
    script = """if True:
        import os, time, zlib
        memory = os.urandom(64 << 20)
        before, children = zlib.crc32(memory), [os.fork() for _ in range(2)]
        print("ready", flush=True)
        while not os.path.exists("sharers.stop"):
            time.sleep(0.05)
        print(zlib.crc32(memory) == before)
    """
    job = lab.start("python3", "-c", script, user="user1", options=("--memory", "160M"))
    until(lambda: lab.logs_of(job).count("ready") == 4, "all to begin")
    assert [move["mode"] for move in lab.move(job, "h2")] == ["stop"]
    (lab.shared / "sharers.stop").touch()
    lab.sh("h1", "sojourn", "wait", job)
    assert lab.logs_of(job).count("True") == 4
