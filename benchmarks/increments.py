"""What a 1 GiB task's checkpoints cost: the bytes of a later one, the task's time, and a restore from the 100th."""

import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Result, a_testbed, seconds_of
from sojourn.text import format_size
from tests.cluster.lab import Lab, until

PROGRAM = Path(__file__).with_name("rewriter.c")
CHECKPOINTS, RESTORES, MINUTES = 100, 5, 2
_STORE = "/var/lib/sojourn/migrator/checkpoints"


class _Task:
    """A task that rewrites 16 MiB at each signal."""

    def __init__(self, lab: Lab, pattern: str) -> None:
        self._lab, self._rounds = lab, 0
        self.job = lab.start("./rewriter", pattern, user="user1")
        lab.await_output(self.job, "set")

    def checkpoint(self, *options: str) -> tuple[int, int]:
        """Rewrite, take a checkpoint, and return the bytes that h1 has stored and that h2 has received."""
        self._rounds += 1
        self._lab.sh("h1", "sojourn", "signal", "USR1", self.job)
        self._lab.await_output(self.job, f"round {self._rounds}\n")
        before = self._received_bytes()
        (saved,) = self._lab.ask("h1", "sojourn", "checkpoint", *options, self.job)
        return saved["new_bytes"], self._received_bytes() - before

    def restore_seconds(self) -> float:
        return seconds_of(self._lab, "sojourn", "restore", "--on", "h1", self.job, pause_seconds=1.0)

    def end(self) -> None:
        self._lab.sh("h1", "sojourn", "cancel", "--now", self.job)

    def _received_bytes(self) -> int:
        return int(self._lab.sh("h2", "cat", "/sys/class/net/eth0/statistics/rx_bytes").stdout)


def _series(lab: Lab, pattern: str) -> Iterator[Result]:
    old, new = _Task(lab, pattern), _Task(lab, pattern)
    first, *later = (old.checkpoint() for _ in range(CHECKPOINTS))
    for index, verb in enumerate(("stored", "sent")):
        sizes = [one[index] for one in later]
        detail = (
            f"{format_size(first[index])} at first, then {format_size(sizes[0])}, and at most {format_size(max(sizes))}"
        )
        what = f"bytes {verb} for 16 MiB of {pattern} pages, mean of {len(later)}, beside the first"
        yield Result(what, 100 * statistics.mean(sizes) / first[index], 5, "%", detail)
    new.checkpoint()
    pairs = []
    for _ in range(RESTORES):
        pairs.append([(task.end(), task.restore_seconds())[1] for task in (old, new)])
    last, earliest = map(statistics.median, zip(*pairs, strict=True))
    detail = f"Medians of {RESTORES}: {last:.2f} s against {earliest:.2f} s"
    yield Result(
        f"a restore from checkpoint {CHECKPOINTS} ({pattern}), beside the first", last / earliest, 1.25, "x", detail
    )
    for task in (old, new):
        task.end()


def _computing(lab: Lab) -> Result:
    """The two tasks take turns, so that both meet the same changes in the machine's speed as far as possible."""

    def stalled_share(*options: str) -> float:
        job = lab.start("./rewriter", "computing", str(60 * MINUTES + 20), user="user1", options=options)
        time.sleep(60 * MINUTES)
        until(lambda: lab.show(job)["ended_at"], "its end")
        assert len(lab.show(job)["checkpoints"]) == MINUTES * bool(options)
        return float(lab.logs_of(job).split()[-1])

    # The run has two checkpoints in 140 s, so the excess is scaled to one in 60 s.
    saved, plain = stalled_share("--checkpoint-every", "1m"), stalled_share()
    ratio = 1 + (saved / plain - 1) * (60 * MINUTES + 20) / (60 * MINUTES)
    detail = f"Mean step beside the median step: {saved:.4f} against {plain:.4f}"
    return Result("a computing task with a checkpoint each minute, beside none", ratio, 1.02, "x", detail)


def run() -> Iterator[Result]:
    with a_testbed(hosts=2) as lab:
        lab.compile(PROGRAM)
        for host in ("h1", "h2"):  # A host's own disk is too small.
            (folder := lab.shared / f"store-{host}").mkdir(0o700)
            lab.sh(host, "mount", "--bind", str(folder), _STORE)
        for pattern in ("adjacent", "scattered"):
            yield from _series(lab, pattern)
        subprocess.run(["sync"], check=True)
        yield _computing(lab)
