"""An owner comes to a workstation, and its guests give way."""

import os
import struct
import subprocess
import time

import pytest

from tests.cluster.lab import Counter, until
from tests.cluster.sharing import Limpet, await_host, await_task, configure, host_row, shrink, why

RULES = '[hosts.h2]\nowners = ["user2"]\n'
# A login whose shell reads what is typed. Each line on its input is a key.
TERMINAL = """if True:
    import os, pty, sys
    ours, theirs = pty.openpty()
    print("logged in", flush=True)
    for _ in sys.stdin:
        os.write(ours, b"\\n"), os.read(theirs, 1), os.read(ours, 99)
"""
KEY, LID = (struct.pack("llHHi", 0, 0, kind, 30, 1) for kind in (1, 5))


@pytest.fixture(autouse=True)
def open_host(lab):
    configure(lab, RULES)
    until(lambda: lab.sh("h2", "sojourn", "give-back", user="user2", expect=None).returncode == 0, "the rules")


def is_idle(lab, job):
    """Return whether the kernel gives the job idle priority for both CPU and I/O."""
    (pod,) = [pod for pod in lab.pods("h2") if pod.name.startswith(job)]
    io = subprocess.run(["ionice", "-p", *map(str, pod.processes())], capture_output=True, text=True, check=False)
    return pod.read("cpu.idle", "cpu").strip() == "1" and set(io.stdout.split()) == {"idle"}


def test_typing_takes_the_host_and_an_idle_login_does_not(lab):
    configure(lab, RULES + 'yield_to_owner = true\nidle_time = "3s"')
    guest, own, limpet = Counter(lab, on="h2"), Counter(lab, on="h2", user="user2"), Limpet(lab).goes_on()
    login = lab.begin("h2", "python3", "-c", TERMINAL, user="user2", stdin=subprocess.PIPE, bufsize=0)
    assert login.stdout.readline() == b"logged in\n"
    time.sleep(5)  # as long as `give-back` is deaf, and longer than the host may take to notice
    assert "h2 is owned" not in (lab.logs / "h2-migrator.log").read_text()

    def typing_until(condition, what):
        until(lambda: login.stdin.write(b"\n") and condition(), what)

    typing_until(lambda: host_row(lab, "h2")["state"] == "owned", "h2 to be owned")
    typing_until(lambda: lab.show(guest.job)["host"] != "h2", "the guest to move off")
    typing_until(lambda: lab.show(limpet.job)["state"] == "suspended", "the guest that cannot to be suspended")
    assert limpet.stands_still()
    typing_until(lambda: is_idle(lab, limpet.job), "it to have idle priority")
    assert not is_idle(lab, own.job)
    assert (lab.show(own.job)["host"], lab.show(own.job)["moves"]) == ("h2", 0)
    own.goes_on()

    await_host(lab, "h2", state="up")
    limpet.goes_on()
    until(lambda: not is_idle(lab, limpet.job), "it to have its priority back")
    login.stdin.close()
    assert "the owner of h2 is using it" in why(lab, guest.job)
    for task in (guest, own, limpet):
        task.finish()


def test_a_guest_has_its_own_io_priority_back_when_it_has_left_or_the_host_opens(lab):
    script = """
        for way in "" "ionice -c 2 -n 6" "ionice -c 3"; do $way sleep 600 & pids="$pids $!"; done
        until [ "$(ionice -p $pids | sort -u | wc -l)" = 3 ]; do sleep 0.1; done
        ionice -p $pids; echo ready; until [ -e priorities.go ]; do sleep 0.1; done; ionice -p $pids; kill $pids
    """
    leaving = lab.start("sh", "-c", script, on="h2", user="user1")
    staying = lab.start("sh", "-c", f"exec 3</dev/fuse; {script}", on="h2", user="user1")
    for job in (leaving, staying):
        lab.await_output(job, "ready")
    lab.sh("h2", "sojourn", "take", user="user2")
    until(lambda: lab.show(leaving)["host"] != "h2", "the guest to move off")
    until(lambda: is_idle(lab, staying), "the other to have idle priority")
    lab.sh("h2", "sojourn", "give-back", user="user2")
    until(lambda: not is_idle(lab, staying), "it to have its priority back")
    (lab.shared / "priorities.go").touch()
    lab.sh("h1", "sojourn", "wait", leaving, staying)
    for job in (leaving, staying):
        before, after = lab.logs_of(job).split("ready\n")
        assert after == before
        assert after.endswith("best-effort: prio 6\nidle\n")


def test_a_host_with_a_keyboard_yields_by_default(lab):
    """The kernel here has no input devices, so a named pipe carries the events."""
    plug = "mkdir -p /dev/input/by-path; mkfifo /dev/input/event3; ln -s ../event3 /dev/input/by-path/a-event-kbd"
    lab.sh("h3", "sh", "-c", plug)
    keyboard = os.open(f"/proc/{lab.daemon_pid('h3', 'migrator')}/root/dev/input/event3", os.O_RDWR)
    os.write(keyboard, LID)
    time.sleep(2)
    assert host_row(lab, "h3")["state"] == "up"
    os.write(keyboard, KEY)
    await_host(lab, "h3", state="owned")
    for action in ("kill", "start"):
        lab.daemon("h3", "migrator", action)
    job = lab.start("sleep", "60")
    assert [one["code"] for one in lab.ask("h1", "migrate", job, "h3", expect=3)["reasons"]] == ["host-closed"]
    lab.sh("h1", "sojourn", "cancel", "--now", job)
    lab.sh("h3", "rm", "-r", "/dev/input")
    os.close(keyboard)
    await_host(lab, "h3", state="up")


def test_only_its_owners_take_a_host_and_no_guest_can_lift_their_hold(lab):
    assert "not among the owners" in lab.sh("h1", "sojourn", "take", "h2", user="user1", expect=3).stderr
    assert "Only root" in lab.sh("h2", "sojourn", "drain", "h2", user="user2", expect=3).stderr
    pinned = Limpet(lab, options=("--pin",), stuck=False).goes_on()
    assert "taken by user2" in lab.sh("h2", "sojourn", "take", user="user2").stdout
    await_task(lab, pinned.job, state="suspended")
    assert "stays suspended" in lab.sh("h1", "sojourn", "resume", pinned.job, user="user1").stderr
    assert pinned.stands_still()
    assert "it is pinned" in why(lab, pinned.job)
    lab.sh("h2", "sojourn", "run", "--on", "h2", "true", user="user2")
    waiting = lab.start("true", on="h2", user="user1")
    assert lab.show(waiting)["state"] == "queued"
    lab.sh("h1", "sojourn", "give-back", "h2", user="user1", expect=3)
    lab.sh("h1", "sojourn", "give-back", "h2", user="user2")
    lab.sh("h1", "sojourn", "wait", waiting)
    pinned.goes_on().finish()


def test_with_nowhere_to_go_a_guest_is_suspended_and_checkpointed_when_the_owner_needs_the_memory(lab):
    shrink(lab, "h2")
    for host in ("h1", "h3"):
        lab.sh("h1", "sojourn", "drain", host)
    guest = Counter(lab, 100, on="h2")
    lab.sh("h2", "sojourn", "take", user="user2")
    await_task(lab, guest.job, state="suspended")
    hog = "import sys; memory = b'x' * (270 << 20); sys.stdin.read()"
    owner = lab.begin("h2", "python3", "-c", hog, user="user2", as_owner=True, stdin=subprocess.PIPE)
    await_task(lab, guest.job, state="checkpointed")
    until(lambda: not lab.pods("h2"), "its memory to be free")
    lab.sh("h1", "sojourn", "undrain", "h3")
    guest.finish()
    assert lab.show(guest.job)["host"] == "h3"
    owner.stdin.close()
    lab.sh("h1", "sojourn", "undrain", "h1")
