"""A program's random changes to files, through power cuts at random moments, beside an undisturbed twin's.

`make crashes` runs 20 seeds, and so 200 power cuts. SOJOURN_CRASH_SEEDS=100:200 runs others.
"""

import os
import random
import time

import pytest

from tests.cluster.crashes import CrashedJob
from tests.cluster.lab import until

SEEDS = range(*map(int, os.environ.get("SOJOURN_CRASH_SEEDS", "0:3").split(":")))
CRASHES = 10 if "SOJOURN_CRASH_SEEDS" in os.environ else 4
PLACES = (
    (None, "h1"),
    ("/home/user1", "h1"),
    ("/home/user1", "h2"),
)  # a share, a home that stays on, one that does not


@pytest.mark.parametrize("seed", SEEDS)
def test_the_files_and_the_output_are_those_of_an_undisturbed_twin(lab, seed):
    dice, (parent, home) = random.Random(seed), PLACES[seed % len(PLACES)]
    program, stop = f"python3 {lab.shared}/random_changes.py", lab.shared / f"stop-{seed}"
    options = "--hosts", "h2,h3", "--checkpoint-every", dice.choice(("1s", "1s", "2s", "1h"))
    job = CrashedJob(lab, *program.split(), str(seed), str(stop), parent=parent, home=home, options=options)
    restores = -1
    for _ in range(CRASHES):
        # Every fourth cut comes without waiting, and so hits the undo or the restore.
        task = job.await_restart(restores) if dice.random() < 0.75 else job.show()
        time.sleep(dice.uniform(0, 2.5))
        task = job.show()
        host = task["host"] or dice.choice(("h2", "h3"))
        lab.crash(host)
        lab.boot(host)
        restores = task["restores"] if task["state"] == "running" else restores
    job.await_restart(restores)
    until(lambda: lab.logs_of(job.id).count("\n") >= 20, "some steps")
    stop.touch()
    output = job.finish()

    twin = f"mkdir ../twin-{seed}; cd ../twin-{seed}; {program} {seed} {len(output.splitlines())}"
    assert output.splitlines() == job.sh(twin).splitlines()
    expected = job.sh(f"cd ../twin-{seed}; {program} describe")
    # The log's own links to files go a moment after the job's end.
    until(lambda: job.sh(f"{program} describe") == expected, "the tree to be the twin's", 20)
    print(f"Seed {seed}: {len(output.splitlines())} steps, and {job.show()['restores']} restarts.")
