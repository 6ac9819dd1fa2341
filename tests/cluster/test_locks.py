"""`migrate --move-locks`: the task has its locks again before it runs, or it is held and says why."""

import fcntl
import re
import secrets
import struct
import threading
from pathlib import Path

import pytest

from tests.cluster.lab import until

WHOLE = struct.pack("hhqqi", fcntl.F_WRLCK, 0, 0, 0, 0)
WAYS = {
    "flock": "fcntl.flock(f, fcntl.LOCK_EX | flags)",
    "posix": "fcntl.lockf(f, fcntl.LOCK_EX | flags, 5, 10)",
    "ofd": f"fcntl.fcntl(f, fcntl.F_OFD_SETLK if flags else fcntl.F_OFD_SETLKW, {WHOLE!r})",
}


class Holder:
    """A task that holds a lock. Its first thread sleeps in a system call, and another keeps a count."""

    def __init__(self, lab, way):
        self.file, self._way = lab.shared / secrets.token_hex(4), WAYS[way]
        program = f"""if True:
            import fcntl, os, threading, time
            f, flags = open("{self.file}", "w"), 0
            {self._way}
            def count():
                while not os.path.exists("{self.file}.go"): print(end=".", flush=True), time.sleep(0.02)
            thread = threading.Thread(target=count)
            thread.start(), thread.join(), print("done")
        """
        self.job = lab.start("python3", "-c", program, user="user1")
        lab.await_output(self.job, ".")

    def lock(self, file, *, wait):
        exec(self._way, {"fcntl": fcntl, "f": file, "flags": 0 if wait else fcntl.LOCK_NB})


@pytest.mark.parametrize("way", WAYS)
def test_the_lock_is_the_tasks_again_on_each_host(lab, way):
    holder = Holder(lab, way)
    for host in ("h2", "h3", "h1"):
        assert lab.ask("h1", "migrate", "--move-locks", holder.job, host, user="user1")["reasons"] == []
        with open(holder.file, "r+") as file, pytest.raises(BlockingIOError):
            holder.lock(file, wait=False)
    holder.file.with_suffix(".go").touch()
    lab.sh("h1", "sojourn", "wait", holder.job)
    assert lab.logs_of(holder.job).lstrip(".") == "done\n"


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("code", ["lock-lost", "file-changed"])
def test_a_task_whose_lock_a_rival_got_is_held(lab, way, code):
    holder = Holder(lab, way)
    with open(holder.file, "r+b", buffering=0) as file:

        def rival():
            holder.lock(file, wait=True)
            if code == "file-changed":
                file.write(b"mine")
                file.close()

        thread = threading.Thread(target=rival, daemon=True)
        thread.start()
        waiting = re.compile(rf"->.*:{holder.file.stat().st_ino} ")
        until(lambda: waiting.search(Path("/proc/locks").read_text()), "the rival to wait")
        done = lab.sh("h1", "migrate", "--move-locks", holder.job, "h2", user="user1", expect=1)
        thread.join()
        task, before = lab.show(holder.job, "h2"), lab.logs_of(holder.job)
        assert (task["state"], task["holds"], [reason["code"] for reason in task["reasons"]]) == (
            "suspended",
            ["lock"],
            [code],
        )
        assert str(holder.file) in done.stderr
        lab.sh("h1", "migrate", holder.job, "h3", expect=3)
        assert lab.logs_of(holder.job) == before
    holder.file.with_suffix(".go").touch()
    lab.sh("h1", "sojourn", "resume", holder.job)
    lab.sh("h1", "sojourn", "wait", holder.job)


def test_a_stopped_process_stays_stopped(lab):
    program = "import fcntl, os; f = open('stopped', 'w'); fcntl.lockf(f, 2); os.kill(os.getpid(), 19); print('woke')"
    job = lab.start("python3", "-c", program, user="user1")
    stopped = lambda host: "T" in lab.sh(host, "ps", "-u", "user1", "-o", "state=").stdout  # noqa: E731
    until(lambda: stopped("h1"), "it to stop")
    lab.sh("h1", "migrate", "--move-locks", job, "h2")
    until(lambda: stopped("h2"), "it to be stopped there")
    lab.sh("h1", "sojourn", "signal", "CONT", job)
    lab.sh("h1", "sojourn", "wait", job)
