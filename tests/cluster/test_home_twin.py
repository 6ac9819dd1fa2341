"""Random file operations in a home through random moves, beside a twin that runs on the home without Sojourn.

SOJOURN_TWIN_SEEDS=100:200 runs more seeds.
"""

import os
import random

import pytest

from tests.cluster.home_folders import HOME, ProjectFolder, mount_ext4
from tests.cluster.lab import until

SEEDS = range(*map(int, os.environ.get("SOJOURN_TWIN_SEEDS", "0:2").split(":")))
MOVES, STEPS_BETWEEN_MOVES = 5, 300
# What the program may have that rules a move out: an exclusive lock, a file whose name is gone or whose rights it has
# taken away, or a folder that it has only just opened.
PASSING = {"shared-lock", "file-unlinked", "file-closed", "connection-busy"}


@pytest.fixture(scope="module")
def disk(lab):
    return mount_ext4(lab, "/data")


@pytest.mark.parametrize("seed", SEEDS)
def test_every_call_and_the_final_tree_match_a_local_twins(lab, disk, seed):
    dice, home = random.Random(seed), ProjectFolder(lab, disk if seed % 2 else HOME)
    record = home.control.with_suffix(".record")
    program = "python3", str(lab.shared / "random_files.py"), str(seed)
    host = dice.choice(("h1", "h2"))
    job = home.run("sh", "-c", f'exec "$@" >{record}', "sh", *program, f"{home.path}/task", str(home.control), on=host)

    def steps():
        return record.read_text().count("\n") if record.exists() else 0

    def go_on():
        goal = steps() + STEPS_BETWEEN_MOVES
        until(lambda: steps() >= goal or not lab.pods(host), "the program to go on")

    for _ in range(MOVES):
        go_on()
        host, mode = dice.choice(sorted({"h1", "h2", "h3"} - {host})), dice.choice(("stop", "pre-copy"))
        print(f"After {steps()} steps: to {host}")
        home.move(job, host, PASSING, "--mode", mode)
    go_on()
    home.control.with_suffix(".stop").touch()
    home.finish(job)

    seen, expected = record.read_text(), home.call(*program, f"{home.path}/twin", "", str(record))
    lines = seen.splitlines()
    for number, (line, twins) in enumerate(zip(lines, expected.splitlines(), strict=True)):
        assert line == twins, "\n".join([f"Step {number} differs, after:", *lines[max(0, number - 10) : number]])
    assert home.tree("task") == home.tree("twin")
