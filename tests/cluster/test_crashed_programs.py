"""Real programs with --restart, through a power cut, end with the files and output of an undisturbed run."""

import subprocess

import pytest

from tests.cluster.crashes import CrashedJob
from tests.cluster.lab import PROGRAMS, until

EVERY = ("--checkpoint-every", "2s")
HOME = "/home/user1"
# Each program goes on until its gate opens, so the crash always comes in the middle of its work.
LOOP = "i=0; until [ -e go ] && [ $((i % 20)) = 0 ]; do i=$((i + 1)); echo $i {}; echo $i; sleep .05; done"
SQLITE = """
import os, sqlite3, sys, time
db = sqlite3.connect("rows.db"); db.execute(f"PRAGMA journal_mode = {sys.argv[1]}"); db.execute("CREATE TABLE rows (n)")
n = 0
while not os.path.exists("go"):
    with db: db.execute("INSERT INTO rows VALUES (?)", (n := n + 1,))
    print(n, flush=True); time.sleep(0.02)
db.close()
"""
HDF5 = """
import h5py, os, time
with h5py.File("steps.h5", "w") as file:
    rows, n = file.create_dataset("rows", (0, 500), maxshape=(None, 500), dtype="i8"), 0
    while not os.path.exists("go"):
        rows.resize(n := n + 1, axis=0); rows[-1] = n; file.flush()
        print(n, flush=True); time.sleep(0.02)
"""
MAKEFILE = r"""
STEPS := $(shell seq 40)
all: $(STEPS:%=out/%.done)
	cat $(STEPS:%=out/%.done) >total; rm -r out
out/%.done: input
	@mkdir -p out; echo $* >>journal; sed "s/^/$* /" input >$@.new; mv $@.new $@; echo $*
	@[ $* != 30 ] || until [ -e go ]; do sleep .05; done; sleep .1
"""


def numbers(count):
    return "".join(f"{number}\n" for number in range(1, count + 1))


def await_more_output(job, count=5):
    goal = job.lab.logs_of(job.id).count("\n") + count
    until(lambda: job.lab.logs_of(job.id).count("\n") >= goal, "more output")


def crash_and_finish(job, *, after_checkpoint=True, host=None):
    """Return how many steps the job's output says that it has made."""
    await_more_output(job, 1)
    if after_checkpoint:
        job.await_checkpoint(max([0, *(one["number"] for one in job.show()["checkpoints"])]))
    await_more_output(job)
    job.crash(host)
    job.sh("touch go")
    output = job.finish()
    count = output.count("\n")
    assert output == numbers(count)
    assert ("restored" if after_checkpoint else "restarted") in job.kinds()
    return count


@pytest.mark.parametrize(
    ("script", "parent", "home", "options"),
    [
        (LOOP.format(">>res.txt"), None, "h1", EVERY),
        ("exec 3>res.txt; " + LOOP.format(">&3"), HOME, "h1", EVERY),
        (LOOP.format(">>res.txt"), HOME, "h2", ()),
    ],
    ids=["closed, on a share", "open, on its home", "at home, from its beginning"],
)
def test_a_shell_loop(lab, script, parent, home, options):
    job = CrashedJob(lab, "sh", "-c", script, parent=parent, home=home, options=options)
    count = crash_and_finish(job, after_checkpoint=bool(options))
    assert job.sh("cat res.txt") == numbers(count)


@pytest.mark.parametrize(
    ("mode", "parent", "options"), [("DELETE", None, EVERY), ("WAL", HOME, EVERY), ("DELETE", HOME, ())]
)
def test_sqlite(lab, mode, parent, options):
    job = CrashedJob(lab, "python3", "-c", SQLITE, mode, parent=parent, options=options)
    count = crash_and_finish(job, after_checkpoint=bool(options))
    read = "db = __import__('sqlite3').connect('rows.db'); print(*db.execute('PRAGMA integrity_check').fetchone())\n"
    read += "for (n,) in db.execute('SELECT n FROM rows'): print(n)"
    assert job.sh(f'python3 -c "{read}"') == "ok\n" + numbers(count)


def test_h5py(lab):
    job = CrashedJob(lab, "python3", "-c", HDF5, options=EVERY)
    count = crash_and_finish(job)
    read = "for row in __import__('h5py').File('steps.h5')['rows']: print(*set(row.tolist()))"
    assert job.sh(f'python3 -c "{read}"') == numbers(count)


def test_make(lab):
    (makefile := lab.shared / "steps.mk").write_text(MAKEFILE)
    job = CrashedJob(lab, "make", "-sf", str(makefile), parent=HOME, options=EVERY, before="echo data >input")
    job.await_checkpoint()
    job.await_lines("journal", min(int(job.sh("wc -l <journal")) + 3, 30))
    job.crash()
    job.sh("touch go")
    assert (job.finish(), job.sh("cat journal"), job.sh("ls")) == (
        numbers(40),
        numbers(40),
        "go\ninput\njournal\ntotal\n",
    )
    assert job.sh("cat total") == numbers(40).replace("\n", " data\n")


def test_an_mpi_job_whose_ranks_write_the_same_files(lab):
    build = "mpicc.mpich", "-o", "ranks_file", PROGRAMS / "ranks_file.c"
    subprocess.run(build, cwd=lab.shared, check=True, umask=0o022)
    job = CrashedJob(lab, str(lab.shared / "ranks_file"), "go", on=None, options=("--mpi", "-n", "3", *EVERY))
    await_more_output(job, 1)
    count = crash_and_finish(job, host=max(task["host"] for task in job.show()["tasks"]))
    for rank in range(3):
        assert job.sh(f"sed -n 's/^{rank} //p' log") == numbers(count)
    assert job.sh("od -An -v -td8 sums").split() == [str(count * (count + 1) // 2)] * 3


def test_independent_tasks_of_one_job_go_back_together_even_one_that_has_exited(lab):
    script = """
        if [ $SOJOURN_RANK = 0 ]; then until [ -e first ]; do sleep .05; done; echo zero >>log; exit; fi
        i=0; until [ -e go ]; do i=$((i + 1)); echo $i >>log; sleep .05; done; echo $i"""
    job = CrashedJob(lab, "sh", "-c", script, options=("-n", "2", "--checkpoint-every", "1h"))
    job.await_lines("log", 1)
    lab.sh("h1", "sojourn", "checkpoint", f"{job.id}.1", user="user1")
    waiting = lab.begin("h1", "sojourn", "wait", job.id, user="user1")
    job.sh("touch first")
    until(lambda: job.show()["state"] == "exited", "the first task to exit")
    job.sh("rm first")
    job.crash()
    job.sh("touch go")
    until(lambda: job.show()["tasks"][1]["state"] == "exited", "the second task to exit")
    assert (waiting.poll(), "zero" in job.sh("cat log")) == (None, False)
    job.sh("touch first")
    assert waiting.wait(60) == 0
    assert job.sh("cat log") == numbers(int(job.finish())) + "zero\n"


def test_a_job_of_several_tasks_that_crashes_twice_without_a_checkpoint_is_undone_twice(lab):
    script = "i=0; until [ -e go ]; do i=$((i + 1)); echo $i >>log$SOJOURN_RANK; sleep .05; done"
    job = CrashedJob(lab, "sh", "-c", script, parent="/home/user1", options=("-n", "3"))
    for _ in range(2):
        for rank in range(3):
            job.await_lines(f"log{rank}", 3)
        job.crash()
    job.sh("touch go")
    job.finish()
    for log in (job.sh(f"cat log{rank} 2>/dev/null || true") for rank in range(3)):
        assert log == numbers(log.count("\n"))
