"""Runs programs that check their own state, and disturbs them in every way that a program must not be able to notice.

A case is a Python or C program under `cases/`. It sets something up, calls `disturbed()`, and then checks what it has
set up. It exits with 0 if all is well. The cases of one folder run as one task, each in its own working folder.
"""

import json
import secrets
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.cluster.faults.host import Host
from tests.cluster.faults.pausing import paused_at
from tests.cluster.lab import until

CASES = Path(__file__).with_name("cases")
USER = "user1"
_SCRIPT = """
export PYTHONPATH=$PWD/$1 PYTHONDONTWRITEBYTECODE=1
for folder in $1/*/; do (cd $folder; ./program >said 2>&1; echo $? >status) & done
wait
"""


def programs(folder):
    return sorted(path for path in (CASES / folder).iterdir() if path.suffix in (".py", ".c"))


class Task:
    """One task that runs these cases. It is on h1, with every case ready, when the constructor returns."""

    def __init__(self, lab, sources, user=USER):
        self.lab, self.user, self._root = lab, user, lab.shared / f"cases-{secrets.token_hex(4)}"
        self.folders = [self._root / source.stem for source in sources]
        for source, folder in zip(sources, self.folders, strict=True):
            folder.mkdir(parents=True)
            if source.suffix == ".c":
                subprocess.run(["cc", "-pthread", f"-I{CASES}", "-o", folder / "program", source], check=True)
            else:
                (folder / "program").write_text(f"#!/usr/bin/python3\n{source.read_text()}")
            for path in (folder / "program", folder):
                path.chmod(0o777)
        shutil.copyfile(CASES / "case.py", self._root / "case.py")
        (self._root / "case.py").chmod(0o644)
        self._root.chmod(0o755)
        self.job = lab.start("sh", "-c", _SCRIPT, "sh", self._root.name, user=user)
        until(
            lambda: all(any(folder.glob("ready")) or any(folder.glob("status")) for folder in self.folders), "the cases"
        )
        failures = {folder.name: _outcome(folder) for folder in self.folders if not any(folder.glob("ready"))}
        assert not failures, failures

    def migrate(self, *arguments, expect=0):
        return json.loads(
            self.lab.sh("h1", "migrate", self.job, *arguments, "--json", user=self.user, expect=expect).stdout
        )

    def finish(self):
        """Lets the cases check their state. Each must pass."""
        for folder in self.folders:
            (folder / "go").touch()
        self.lab.sh("h1", "sojourn", "wait", self.job)
        failures = {folder.name: _outcome(folder) for folder in self.folders if _outcome(folder)}
        assert not failures, failures


def _outcome(folder):
    status = (folder / "status").read_text().strip()
    return "" if status == "0" else f"status {status}: {(folder / 'said').read_text()}"


def left_alone(task):
    """Shows that the cases expect what the kernel does."""


def moves(task):
    task.migrate("h2", "--check")
    task.lab.move(task.job, "h2", "h3", "h1", user=task.user)


def checkpoints(task):
    """The task goes on after the first, and is restored from the second."""
    for command in (("checkpoint",), ("checkpoint", "--stop"), ("restore", "--on", "h2")):
        task.lab.sh("h1", "sojourn", *command, task.job, user=task.user)


def rollbacks(task):
    """Twice, the destination's CRIU dies after it has restored a copy. The second time, the source's dies too."""
    source, destination = (Host(task.lab, name, disk_mib=None) for name in ("h1", "h2"))
    with ThreadPoolExecutor() as pool:
        for victims in ([destination], [source, destination]):
            with paused_at(
                "ready", {"source": source}, task.job, lambda: pool.submit(task.migrate, "h2", expect=1)
            ) as move:
                for victim in victims:
                    victim.kill_criu(task.job)
            move.result()
            until(lambda: not any(task.job in left for left in task.lab.leftovers("h2")), "h2 to drop the copy")
    assert task.lab.show(task.job)["host"] == "h1"


WAYS = (left_alone, moves, checkpoints, rollbacks)


def assert_unnoticed(lab, sources, way):
    task = Task(lab, sources)
    way(task)
    task.finish()


def assert_refused(lab, source, code, words):
    """The check before the freeze refuses a move and a checkpoint, names the cause, and does the case no harm."""
    task = Task(lab, [source])
    for arguments in (("h2", "--check"), ("h2",)):
        reasons = task.migrate(*arguments, expect=3)["reasons"]
        assert any(reason["code"] == code and words in reason["message"] for reason in reasons), reasons
    assert words in lab.sh("h1", "sojourn", "checkpoint", task.job, user=task.user, expect=3).stderr
    task.finish()
