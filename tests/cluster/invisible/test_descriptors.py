"""The state of descriptors other than sockets."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sojourn_migrator.supplements.descriptors import eventfds
from tests.cluster.faults.host import Host
from tests.cluster.faults.pausing import paused_at
from tests.cluster.invisible.harness import CASES, WAYS, Task, assert_refused, assert_unnoticed, programs
from tests.cluster.test_plain_processes import Plain

REFUSED, WATCHING = CASES / "descriptors_refused", CASES / "descriptors_watching" / "names.py"


@pytest.mark.parametrize("way", WAYS)
def test_it_is_carried(lab, way):
    assert_unnoticed(lab, programs("descriptors"), way)


@pytest.mark.parametrize(
    ("case", "code", "words"), [("leases", "lease", "lease on /tmp/own"), ("dnotify", "kernel-object", "dnotify")]
)
def test_a_refusal_opens_nothing_that_would_signal_the_task(lab, case, code, words):
    assert_refused(lab, REFUSED / f"{case}.py", code, words)


def test_the_check_names_all_that_criu_would_fail_on(lab):
    task = Task(lab, [REFUSED / "unsavable.py"])
    said = " ".join(reason["message"] for reason in task.migrate("h2", "--check", expect=3)["reasons"])
    causes = ("pipes open", "packet mode", "O_PATH", "outside the", "a thread", "epoll set", "lives on", "O_TMPFILE")
    assert [cause for cause in causes if cause not in said] == []
    task.finish()


def test_an_aio_request_that_has_not_completed_keeps_the_task_where_it_is(lab):
    task = Task(lab, [REFUSED / "aio_request.py"])
    (reason,) = task.migrate("h2", expect=3)["reasons"]
    assert "AIO request that has not completed" in reason["message"]
    task.finish()


def test_what_was_taken_out_comes_back_when_criu_is_killed_in_the_dump(lab):
    cases = {
        "descriptors": ("epoll_sets.py", "sigio.c"),
        "ipc": ("queues.c",),
        "sockets": ("udp_errors.py", "unix_queues.py"),
        "terminals": ("typed_ahead.py", "held_output.py"),
    }
    task = Task(lab, [CASES / folder / name for folder, names in cases.items() for name in names])
    source = Host(lab, "h1", disk_mib=None)
    with ThreadPoolExecutor() as pool:
        with paused_at(
            "written", {"source": source}, task.job, lambda: pool.submit(task.migrate, "h2", expect=1)
        ) as move:
            source.kill_criu(task.job)
        move.result()
    task.finish()


def change(folder):
    with (folder / "grown").open("a") as file:
        file.write("more")
    (folder / "new").touch()
    (folder / "removed").unlink()
    (folder / "renamed").rename(folder / "other")


@pytest.mark.parametrize("outcome", ["moved", "rolled-back"])
def test_a_watch_reports_what_others_do_in_the_freeze(lab, outcome):
    task, source = Task(lab, [WATCHING]), Host(lab, "h1", disk_mib=None)
    with ThreadPoolExecutor() as pool:
        with paused_at(
            "ready", {"source": source}, task.job, lambda: pool.submit(task.migrate, "h2", expect=None)
        ) as move:
            change(task.folders[0] / "watched")
            if outcome == "rolled-back":
                Host(lab, "h2", disk_mib=None).kill_criu(task.job)
        assert move.result()["outcome"] == outcome
    task.finish()


def test_a_watch_reports_what_others_did_while_the_task_was_stored(lab):
    task = Task(lab, [WATCHING])
    lab.sh("h1", "sojourn", "checkpoint", "--stop", task.job, user=task.user)
    change(task.folders[0] / "watched")
    lab.sh("h1", "sojourn", "restore", "--on", "h2", task.job, user=task.user)
    task.finish()


def test_a_watch_on_a_folder_that_the_destination_lacks_is_refused_before_the_freeze(lab):
    lab.sh("h1", "mkdir", "-m", "755", "/etc/only-here")
    program = "libc = ctypes.CDLL(None); libc.inotify_add_watch(libc.inotify_init(), b'/etc/only-here', 0x100)"
    plain = Plain(lab, f"{program}\npause(); print('end')")
    (reason,) = lab.ask("h1", "migrate", plain.pid, "h2", "--check", user="user1", expect=3)["reasons"]
    assert reason["code"] == "file-missing"
    assert "/etc/only-here" in reason["message"]
    assert plain.finish() == ("end\n", 0)


def test_a_plain_process_keeps_its_events_and_its_semaphore(lab):
    program = """
        libc, counter, folder = ctypes.CDLL(None), os.eventfd(2, os.EFD_SEMAPHORE), f"watched-{os.getpid()}"
        os.mkdir(folder); fd = libc.inotify_init(); libc.inotify_add_watch(fd, folder.encode(), 0xFFF)
        os.mknod(f"{folder}/a"); pause(); print(os.read(fd, 999)[16:].rstrip(bytes(1)), os.eventfd_read(counter))
        print("end")
    """
    plain = Plain(lab, program)
    lab.sh("h1", "migrate", plain.pid, "h2", user="user1")
    assert plain.finish() == ("b'a' 1\nend\n", 137)


def test_a_plain_process_can_still_name_its_file_in_tmp(lab):
    program = """
        fd = os.open("/tmp", os.O_TMPFILE | os.O_RDWR); os.write(fd, b"result"); pause()
        ctypes.CDLL(None).linkat(-100, b"/proc/self/fd/%d" % fd, -100, b"/tmp/named", 0x400)
        print(open("/tmp/named").read()); print("end")
    """
    plain = Plain(lab, program)
    lab.sh("h1", "migrate", plain.pid, "h2", user="user1")
    assert plain.finish() == ("result\nend\n", 137)


@pytest.mark.parametrize("flags", [0, os.EFD_SEMAPHORE])
@pytest.mark.parametrize("initial", [0, 1, 2, 7])
def test_a_read_shows_an_eventfds_mode_and_leaves_its_count(flags, initial):
    fd = os.eventfd(initial, flags)
    try:
        assert eventfds.is_semaphore(fd, initial) == bool(flags)
        assert re.search(rf"eventfd-count: +{initial}\n", Path(f"/proc/self/fdinfo/{fd}").read_text())
    finally:
        os.close(fd)
