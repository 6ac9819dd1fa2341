"""What the undo log of `--restart` costs a job that streams output or commits to SQLite, wherever its files are."""

import statistics
from collections.abc import Iterator

from benchmarks.harness import Result, a_testbed
from tests.cluster.home_folders import mount_ext4
from tests.cluster.lab import Lab

RUNS = 5
_TIMED = "import os, sqlite3, sys, time\nbegan = time.monotonic()\n{}\nprint(time.monotonic() - began, file=sys.stderr)"
_STREAM = """
with open({}, "wb", buffering=0) as file:
    for _ in range(2048): file.write(bytes(128 << 10))
    {}
"""
_COMMITS = """
db = sqlite3.connect("rows.db"); db.execute("CREATE TABLE rows (text)")
for n in range(500):
    with db: db.execute("INSERT INTO rows VALUES (?)", (str(n) * 50,))
"""
_WORKS = {
    "streaming 256 MiB to a file": (_STREAM.format('"stream"', "os.fsync(file.fileno())"), 1.1),
    "500 SQLite commits": (_COMMITS, 1.25),
}


def _pair(lab: Lab, folder: str, host: str, work: str) -> tuple[float, float]:
    def seconds(*options: str) -> float:
        run = "sojourn", "run", "--on", host, *options, "--", "python3", "-c", _TIMED.format(work)
        script = 'cd "$0" && rm -f stream rows.db && sync && "$@" >/dev/null'
        return float(lab.sh("h1", "sh", "-c", script, folder, *run, user="user1").stderr)

    pairs = [(seconds("--restart"), seconds()) for _ in range(RUNS)]
    logged, plain = map(statistics.median, zip(*pairs, strict=True))
    return logged, plain


def run() -> Iterator[Result]:
    with a_testbed(hosts=2) as lab:
        lab.sh("h1", "mkdir", share := str(lab.shared / "work"), user="user1")
        disk = mount_ext4(lab, "/data", mib=1024)
        places = {"at home": (disk, "h1"), "on a share": (share, "h2"), "away from home": (disk, "h2")}
        cases = [("streaming 256 MiB to standard output", (share, "h2"), _STREAM.format(1, "pass"), 1.1)]
        cases += [(f"{what} {where}", place, *work) for what, work in _WORKS.items() for where, place in places.items()]
        for what, place, work, most in cases:
            logged, plain = _pair(lab, *place, work)
            detail = f"Medians of {RUNS}: {logged:.2f} s against {plain:.2f} s"
            yield Result(f"{what}, with --restart beside without", logged / plain, most, "x", detail)
