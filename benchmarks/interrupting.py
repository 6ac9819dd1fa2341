"""How long `cancel --now`, `suspend` and `migrate --abort` take behind a move on a 10 Mbit/s link, and with no move."""

import statistics
import time
from collections.abc import Iterator

from benchmarks.harness import Result, a_testbed
from tests.cluster.lab import Counter, Lab, until

RUNS = 3
BALLAST_MIB = 128  # which would take almost two minutes
_FILLING_SECONDS = 2.0  # for the stream to fill every buffer on its way
# Each command, and its exit code with no move.
COMMANDS = {"sojourn cancel --now": 0, "sojourn suspend": 0, "migrate --abort": 3}


def run() -> Iterator[Result]:
    with a_testbed(2) as lab:
        lab.throttle("h2", "10mbit")
        for command in COMMANDS:
            alone = statistics.median(_seconds(lab, command, None) for _ in range(RUNS))
            for mode in ("pre-copy", "stop"):
                behind = statistics.median(_seconds(lab, command, mode) for _ in range(RUNS))
                detail = f"{behind * 1000:.0f} ms against {alone * 1000:.0f} ms, medians of {RUNS}"
                yield Result(f"`{command}` behind a move by {mode}, against no move", behind / alone, 5, "x", detail)


def _seconds(lab: Lab, command: str, mode: str | None) -> float:
    """The command is typed on the destination, so it crosses the slow link too."""
    job = Counter(lab, BALLAST_MIB).job
    if mode:
        migrate = lab.begin("h1", "migrate", job, "h2", "--mode", mode)
        until(lambda: lab.show(job)["step"] == ("freezing" if mode == "stop" else "copying"), "the stream to begin")
    time.sleep(_FILLING_SECONDS)
    began = time.monotonic()
    lab.sh("h2", *command.split(), job, expect=0 if mode else COMMANDS[command])
    seconds = time.monotonic() - began
    if mode and migrate.wait(60) != 1:
        raise RuntimeError("the move was not rolled back")
    lab.sh("h1", "sojourn", "cancel", "--now", job)
    return seconds
