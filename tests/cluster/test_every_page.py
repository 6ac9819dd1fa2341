"""No page is ever wrong, whatever a task does to its memory and whatever happens to its page loader."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sojourn.text import MIB
from sojourn_migrator.keeper import criu_launcher
from sojourn_migrator.memory import layout
from sojourn_migrator.stream import memory_sender
from tests.cluster.churning import TRACKERS, Churn, frozen_bytes, set_moves
from tests.cluster.lab import PYTHON, Counter, bytes_in, until

INTACT = (0, "intact\n")
STILL_MIB = 72  # the most that the churning part can grow to, all of which may change in the last moment


@pytest.mark.parametrize("tracker", TRACKERS[::-1])
def test_a_task_that_never_leaves_its_memory_alone_is_moved_and_checkpointed(lab, tracker):
    set_moves(lab, f'tracker = "{tracker}"')
    churn = Churn(lab, seed=len(tracker), forks=False, still_mib=STILL_MIB)
    churn.go_round(6)
    assert max(map(frozen_bytes, lab.show(churn.job)["history"])) < STILL_MIB * MIB
    churn.begin_to_fork()  # a child that is born just before the freeze has all its memory sent in it
    churn.go_round(6)
    assert min(move["bytes_sent"] - frozen_bytes(move) for move in lab.show(churn.job)["history"]) > STILL_MIB * MIB
    for command in (["checkpoint"], ["checkpoint", "--stop"], ["restore", "--on", "h2"]):
        lab.sh("h1", "sojourn", *command, churn.job)
    assert churn.finish() == INTACT


def stop_the_page_loader(lab, host, job):
    """Once it has begun on the bulk. It runs only when this thread does not."""
    os.setpriority(os.PRIO_PROCESS, 0, -20)
    loader = until(lambda: lab.process_of(host, job, "sojourn-filler"), "the page loader to start")
    os.sched_setscheduler(loader, os.SCHED_IDLE, os.sched_param(0))
    store = Path(f"/proc/{lab.keeper_pid(host, job)}/cwd/scratch/store")
    while not list(store.glob("*.held")):
        time.sleep(0.001)
    most = bytes_in(store)
    while bytes_in(store) > most - 16 * MIB:
        time.sleep(0.001)
    os.kill(loader, signal.SIGSTOP)
    return loader


@pytest.mark.parametrize("then", [("migrate", "h3"), ("sojourn", "checkpoint")])
def test_a_task_waits_for_a_page_loader_that_has_died_and_so_does_its_next_move(lab, then):
    churn = Churn(lab, seed=5, mib=256)
    with ThreadPoolExecutor(1) as thread:
        stopping = thread.submit(stop_the_page_loader, lab, "h2", churn.job)
        churn.move("h2")
        loader = stopping.result(60)
    assert lab.stored_bytes("h2", churn.job) > 0
    command = (then[0], churn.job, then[1]) if then[0] == "migrate" else (*then, churn.job)
    second = lab.begin("h1", *command)
    until(lambda: lab.show(churn.job)["state"] == "moving" or then[0] != "migrate", "the second move to begin")
    with Path(f"/proc/{lab.keeper_pid('h2', churn.job)}/cwd/keeper.log").open() as log:
        os.kill(loader, signal.SIGKILL)
        assert second.wait(120) == 0, second.stderr.read()
        assert "The task waits for another" in log.read()
    assert churn.finish() == INTACT


def alter(lab, host, module, old, new):
    """Replace text in a module's source on one host, and restart that host's migrator."""
    source, name = Path(module.__file__).read_text(), module.__name__
    assert source.count(old) == 1
    (lab.shared / name).write_text(source.replace(old, new))
    path = lab.sh(host, PYTHON, "-c", f"import {name} as it; print(it.__file__)").stdout
    lab.sh(host, "mount", "--bind", name, path.strip())
    for action in ("kill", "start"):
        lab.daemon(host, "migrator", action)


def test_a_source_whose_kernel_cannot_scan_pages_as_before_linux_6_7(fresh):
    alter(fresh, "h1", layout, "_PROTECT_MATCHING = 0xC0606610", "_PROTECT_MATCHING = 0xC060661F")
    alter(fresh, "h1", criu_launcher, '{"LD_PRELOAD"', '{"CRIU_FAULT": "135", "LD_PRELOAD"')  # FI_DONT_USE_PAGEMAP_SCAN
    assert "found by hashes" in fresh.sh("h1", "sojourn", "doctor", expect=None).stdout
    churn = Churn(fresh, seed=3)
    for host in ("h2", "h1", "h3"):
        churn.move(host, "--audit")
    assert churn.finish() == INTACT


def test_a_child_that_is_forked_during_lazy_loading_gets_its_memory_and_breaks_no_limit(lab):
    script = """if True:
        import os, time, zlib
        memory = os.urandom(192 << 20)
        before, disk = zlib.crc32(memory), os.stat("/tmp").st_dev
        print("ready", flush=True)
        while os.stat("/tmp").st_dev == disk:  # until it has moved
            time.sleep(0.001)
        child = os.fork()
        print(zlib.crc32(memory) == before, flush=True)
        child and os.wait()
    """
    job = lab.start("python3", "-c", script, options=("--memory", "256M"))
    lab.await_output(job, "ready")
    lab.move(job, "h2")
    lab.sh("h1", "sojourn", "wait", job)
    assert lab.logs_of(job) == "ready\nTrue\nTrue\n"


def test_without_the_last_round_the_audit_refuses_and_the_task_finds_a_wrong_page(fresh):
    alter(fresh, "h1", memory_sender, "        yield from self.changes(whole=last)\n", "")
    counter = Counter(fresh, ballast_mib=16)
    audited = fresh.ask("h1", "migrate", counter.job, "h2", "--mode", "pre-copy", "--audit", expect=1)
    assert "The audit found" in audited["reasons"][0]["message"]
    counter.finish()
    churn = Churn(fresh, seed=1)
    churn.move("h2")
    assert churn.finish() != INTACT
