"""Real programs at their default settings, as an ordinary user, in a home that only h1 has.

Each works in rounds until it is told to stop, and meanwhile travels from the home over both other hosts and back. The
home is cut off for a while. Several programs share each journey.
"""

import textwrap

from tests.cluster.home_folders import HOME, USER, ProjectFolder, refusals
from tests.cluster.lab import PROGRAMS, until

WALKING, LOCKED = "connection-busy", "shared-lock"
GIT = (
    "export GIT_AUTHOR_NAME=A GIT_AUTHOR_EMAIL=a@example.org GIT_AUTHOR_DATE='1700000000 +0000'\n"
    "export GIT_COMMITTER_NAME=A GIT_COMMITTER_EMAIL=a@example.org GIT_COMMITTER_DATE='1700000000 +0000'\n"
)
# Under `make test`, an inner make would inherit the outer one's options, and print the name of its folder.
C_PROJECT = r"""
unset MAKEFLAGS MAKELEVEL
for n in 1 2 3 4 5 6; do echo "int part$n(void) { return $n; }" >part$n.c; done
cat >main.c <<'END'
#include <stdio.h>
int part1(void), part2(void), part3(void), part4(void), part5(void), part6(void);
int main(void) { printf("%d\n", part1() + part2() + part3() + part4() + part5() + part6()); }
END
printf 'sum: $(patsubst %%.c,%%.o,$(sort $(wildcard *.c)))\n\t$(CC) -o $@ $^\n' >Makefile
"""
TREE = """
mkdir tree; cd tree
for a in 1 2 3 4; do for b in 1 2 3; do
    mkdir -p $a/$b; for c in 1 2 3 4 5 6; do seq $a$b$c >$a/$b/$c; done
    ln $a/$b/1 $a/$b/hard; ln -s 2 $a/$b/soft
done; done
find . -exec touch -h -d @1700000000.123456789 {} +; cd ..
"""
PYTHON_ROUNDS = """
import itertools, os, sys, time
def rounds():
    for number in itertools.count(1):
        yield number
        with open(sys.argv[1] + ".rounds", "a") as file:
            print(file=file)
        if os.path.exists(sys.argv[1] + ".stop"):
            return
        time.sleep(0.3)
        while os.path.exists(sys.argv[1] + ".yield"):
            time.sleep(0.1)
"""
REPORT = """
import os, subprocess, sys
import numpy
assert numpy.__file__.startswith(sys.prefix) and sys.prefix != sys.base_prefix
os.chdir("project")
with open("report", "w") as report:
    numbers = numpy.loadtxt("data.gz", dtype=numpy.int64)
    numpy.save("numbers.npy", numbers * 0)
    mapped = numpy.load("numbers.npy", mmap_mode="r+")
    mapped[::2] = numbers[::2]
    os.system(%r)
    mapped[1::2] = numbers[1::2]
    print(int(subprocess.check_output("./sum")), mapped.sum(), file=report)
print("done")
"""


class Traveller:
    """A program in a folder of its own. It adds a line to CONTROL.rounds for each round, until CONTROL.stop exists."""

    passing = ()  # the refusals that may last for a moment

    def __init__(self, lab):
        self.lab, self.folder = lab, ProjectFolder(lab)
        self.control = self.folder.control

    def rounds(self):
        counter = self.control.with_suffix(".rounds")
        return counter.read_text().count("\n") if counter.exists() else 0

    def tasks(self):
        return self.lab.show(self.job)["tasks"]

    def move(self, host):
        for task in self.tasks():
            if task["host"] != host:
                self.folder.move(task["task"], host, self.passing)

    def finish(self):
        return self.folder.finish(self.job)


class Script(Traveller):
    """A shell script, whose twin later does as many rounds on the home without Sojourn."""

    passing = (WALKING,)

    def __init__(self, lab, setup, each_round):
        super().__init__(lab)
        self._setup, self._each_round = setup, each_round
        script = self._filled(
            "[ -e $0.stop ]", "echo >>$0.rounds; sleep 0.5; while [ -e $0.yield ]; do sleep 0.1; done"
        )
        self.job = self.folder.run("sh", "-ec", script, self.control)

    def _filled(self, condition, pause):
        return f"{self._setup}\nn=0; until {condition}; do n=$((n + 1))\n{self._each_round}\n{pause}\ndone"

    def twin(self):
        twin = ProjectFolder(self.lab)
        return twin, twin.sh(self._filled(f"[ $n = {self.rounds()} ]", ""))


class Database(Traveller):
    """It spends a part of each round in the middle of a transaction."""

    passing = (LOCKED,)
    PROGRAM = """
        import sqlite3
        database = sqlite3.connect("data.db")
        if sys.argv[2] == "wal":
            database.execute("pragma journal_mode = wal")
        database.execute("create table rows (round, filler)")
        for number in rounds():
            with database:
                database.executemany("insert into rows values (?, randomblob(900))", [(number,)] * 50)
                time.sleep(0.05)
            assert database.execute("select count(*) from rows").fetchone() == (50 * number,)
    """

    def __init__(self, lab, mode):
        super().__init__(lab)
        self._mode = mode
        self.job = self.folder.run(*python(self.PROGRAM), self.control, mode)

    def check(self):
        queries = "pragma journal_mode", "pragma integrity_check", "select round, count(*) from rows group by 1"
        expected = [[(self._mode,)], [("ok",)], [(number + 1, 50) for number in range(self.rounds())]]
        assert query(self.folder, "data.db", *queries) == str(expected)
        assert self.folder.sh("ls") == "data.db\n"


class Notebook(Traveller):
    """A Jupyter kernel, which keeps its connection file and its history in the home, and a client that feeds it."""

    passing = (LOCKED, WALKING)
    PROGRAM = """
        os.dup2(os.open("warnings", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        from jupyter_client.manager import start_new_kernel
        manager, client = start_new_kernel(startup_timeout=200)
        def execute(cell):
            assert client.execute_interactive(cell)["content"]["status"] == "ok"
        execute("total = 0")
        for number in rounds():
            execute(f"total += {number}; print(total, file=open('totals', 'a'))")
        client.stop_channels()
        manager.shutdown_wait_time = 200
        manager.shutdown_kernel()
    """

    def __init__(self, lab):
        super().__init__(lab)
        self.job = self.folder.run(*python(self.PROGRAM), self.control)

    def check(self):
        numbers = range(1, self.rounds() + 1)
        cells = ["total = 0", *(f"total += {number}; print(total, file=open('totals', 'a'))" for number in numbers)]
        history = f"{HOME}/.ipython/profile_default/history.sqlite"
        found = query(self.folder, history, "pragma integrity_check", "select source_raw from history order by line")
        assert found == str([[("ok",)], [(cell,) for cell in cells]])
        assert "history" not in self.folder.sh("cat warnings").lower()
        assert self.folder.sh("cat totals").split() == [str(number * (number + 1) // 2) for number in numbers]


class PlainProcess(Traveller):
    """It is started without Sojourn, and its first move is `migrate PID`."""

    PROGRAM = """
        with open("kept-open", "w") as file:
            for number in rounds():
                print(number, file=file, flush=True)
                with open("reopened", "a") as other:
                    print(number, file=other)
        print("done")
    """

    def __init__(self, lab):
        super().__init__(lab)
        self.job, script = None, 'cd "$0"; nohup "$@" >out 2>&1 </dev/null & echo $!; wait'
        shell = lab.begin(
            "h1", "sh", "-c", script, self.folder.path, *python(self.PROGRAM), str(self.control), user=USER
        )
        self._pid = shell.stdout.readline().decode().strip()

    def move(self, host):
        if self.job:
            super().move(host)
        elif host != "h1":
            self.job = self.lab.ask("h1", "migrate", self._pid, host, user=USER)["task"].partition(".")[0]

    def check(self):
        numbers = "".join(f"{number + 1}\n" for number in range(self.rounds()))
        assert self.folder.sh("cat kept-open reopened out") == f"{numbers}{numbers}done\n"


class MpiJob(Traveller):
    passing = (WALKING,)

    def __init__(self, lab):
        super().__init__(lab)
        self.folder.sh("mpicc.mpich -o sums_file -xc -", input=(PROGRAMS / "sums_file.c").read_text())
        self.job = self.folder.run("./sums_file", self.control, on=None, options=("--mpi", "-n", "2"))

    def check(self):
        lines = [f"{number:7} {rank:7} {3 * number:7}" for number in range(self.rounds()) for rank in (0, 1)]
        assert self.folder.sh("cat sums").splitlines() == lines


class Map(Traveller):
    """`sojourn map` with one worker, whose items are the rounds."""

    passing = (WALKING,)
    FEED = """n=0; until [ -e $0.stop ]; do
        if [ $n -le $(($(cat $0.rounds 2>/dev/null | wc -l) + 1)) ]; then n=$((n + 1)); echo $n; fi; sleep 0.2
    done; echo $n >items"""
    ITEM = "echo $(($(cat factor) * $1)) >product-$1; cat product-$1; echo >>$0.rounds"

    def __init__(self, lab):
        super().__init__(lab)
        known = {task["job"] for task in lab.ask("h1", "sojourn", "ps")}
        script = (
            f"cd {self.folder.path}; echo 7 >factor; ({self.FEED}) | sojourn map -k -j1 -- sh -c '{self.ITEM}' $0 {{}}"
        )
        self._main = lab.begin("h1", "sh", "-c", script, str(self.control), user=USER, text=True)
        (self.job,) = until(lambda: {task["job"] for task in lab.ask("h1", "sojourn", "ps")} - known, "the worker")

    def finish(self):
        self._output = self._main.communicate(timeout=120)
        assert self._main.returncode == 0, self._output

    def check(self):
        count = int(self.folder.sh("cat items"))
        products = "".join(f"{7 * (number + 1)}\n" for number in range(count))
        assert self._output[0] == self.folder.sh(f"cat $(seq -f product-%g {count})") == products


def python(program):
    return "/usr/bin/python3", "-c", PYTHON_ROUNDS + textwrap.dedent(program)


def query(folder, database, *queries):
    program = "import sqlite3, sys; print([sqlite3.connect(sys.argv[1]).execute(q).fetchall() for q in sys.argv[2:]])"
    return folder.call("python3", "-c", program, database, *queries).strip()


def travel(lab, *travellers):
    """Move the programs from h1 over h2 and h3 back to h1, and return their outputs. On h3 they lose their home."""

    def go_on():
        for one, before in [(one, one.rounds()) for one in travellers]:
            until(lambda one=one, before=before: one.rounds() > before + 1, f"{one.control} to go on", 120)

    def have_waited():
        """A connection to a silent home is given up after 5 s, so this outage needs a new one."""
        tasks = lab.ask("h3", "sojourn", "ps", expect=None)
        waiting = {task["job"] for task in tasks if ((task["home_traffic"] or {}).get("silent_seconds") or 0) > 6}
        return waiting >= {one.job for one in travellers if not isinstance(one, Map)}

    go_on()
    for host in ("h1", "h2", "h3"):
        for one in travellers:
            one.move(host)
        go_on()
    lab.cut("h1")
    try:
        until(have_waited, "the programs to wait for their home")
    finally:
        lab.heal("h1")
    go_on()
    until(lambda: {host["state"] for host in lab.ask("h1", "sojourn", "hosts")} == {"up"}, "the hosts to report")
    for one in travellers:
        one.move("h1")
    go_on()
    for one in travellers:
        assert {(task["host"], task["moves"] >= 3) for task in one.tasks()} == {("h1", True)}
        one.control.with_suffix(".stop").touch()
    outputs = [one.finish() for one in travellers]
    assert [lab.sh(host, "ls", "-A", HOME).stdout for host in ("h2", "h3")] == ["", ""]
    return outputs


def test_git_make_tar_and_find(lab):
    commit = """
        mkdir -p part$((n % 3)); seq $n 900 >part$((n % 3))/$n; echo $n >>log; git add -A; git commit -qm "Round $n"
        git checkout -q HEAD~1; git checkout -q -; git status --short; git rev-parse HEAD
        [ $((n % 4)) != 0 ] || git gc -q
    """
    git = Script(lab, f"{GIT} git init -qb main; git commit -qm First --allow-empty", commit)
    edit = 'k=$((n % 6 + 1)); echo "int part$k(void) { return $n; }" >part$k.c; make -j3; make -q; ./sum'
    make = Script(lab, f"{C_PROJECT} make -s", edit)
    repack = (
        "tar --format=posix -cf all.tar tree; rm -r tree; tar -xf all.tar; tar -df all.tar; tar -tf all.tar | wc -l"
    )
    tar = Script(lab, TREE, repack)
    find = Script(lab, TREE, "find tree -xdev -printf '%p %y %n %T@ %l\\n' | sort | cksum")
    outputs = travel(lab, git, make, tar, find)

    twins = [one.twin() for one in (git, make, tar, find)]
    assert outputs == [output for _, output in twins]
    assert git.folder.sh("git fsck --strict 2>&1; git status --short") == ""
    assert make.folder.tree() == twins[1][0].tree()
    assert tar.folder.tree("tree") == twins[2][0].tree("tree")
    assert set(tar.folder.sh("find tree -printf '%T@\\n'").split()) == {"1700000000.1234567890"}


def test_find_keeps_a_task_where_it_is_until_it_has_finished(lab):
    folder = ProjectFolder(lab)
    folder.sh(TREE)
    gate = "touch $0.reached; until [ -e $0.open ]; do sleep 0.05; done"
    walk = f"find tree -xdev -path tree/2/2/2 -exec sh -c '{gate}' $0 ';' -o -type f -print"
    job = folder.run("sh", "-ec", f"{walk} >found; until [ -e $0.stop ]; do sleep 0.05; done", folder.control, on="h2")
    until(folder.control.with_suffix(".reached").exists, "find to get half way")
    assert "(find) is walking a tree" in refusals(lab, job, "h3")[WALKING]
    folder.control.with_suffix(".open").touch()
    folder.move(job, "h3", (WALKING,))
    folder.control.with_suffix(".stop").touch()
    folder.finish(job)
    assert folder.sh("cat found") == folder.sh(walk.replace("$0 ';'", f"{folder.control} ';'"))


def test_sqlite_in_both_journal_modes_and_jupyter(lab):
    travellers = Database(lab, "delete"), Database(lab, "wal"), Notebook(lab)
    travel(lab, *travellers)
    for one in travellers:
        one.check()


def test_an_mpi_job_sojourn_map_and_a_plain_process(lab):
    travellers = Map(lab), MpiJob(lab), PlainProcess(lab)
    travel(lab, *travellers)
    for one in travellers:
        one.check()


def test_a_clone_a_build_and_a_python_from_a_venv_leave_the_home_as_a_local_run_does(lab):
    origin, moved, local = ProjectFolder(lab), ProjectFolder(lab), ProjectFolder(lab)
    # Each step is held in the middle of its work for as long as the file $GATE.closed exists.
    hold = 'touch "$GATE.reached"; while [ -e "$GATE.closed" ]; do sleep 0.05; done'
    rule = f"part4.o: held\nheld: part1.o\n\t@{hold.replace('$', '$$')}; touch $@\n"
    origin.sh(f"{C_PROJECT} cat >>Makefile; seq 30000 | gzip >data.gz; head -c 600000 /dev/urandom >noise", input=rule)
    origin.sh(f"{GIT} cat >report.py; git init -qb main; git add -A; git commit -qm First", input=REPORT % hold)
    for folder in (moved, local):
        folder.sh("/usr/bin/python3 -m venv --without-pip venv")
        folder.sh("cp -r /usr/lib/python3/dist-packages/numpy venv/lib/*/site-packages")
    slow_server = f'serve() {{ git-upload-pack "$1" | {{ dd bs=1 count=200000 status=none; {hold}; cat; }}; }}; serve'
    steps = (
        ("git", "clone", "-q", "--upload-pack", slow_server, f"file://{origin.path}", "project"),
        ("make", "-s", "-j", "-C", "project"),
        ("venv/bin/python", "project/report.py"),
    )
    routes = ("h1", "h2", "h3"), ("h2", "h3", "h1"), ("h3", "h1", "h2")
    for number, (command, (first, *route)) in enumerate(zip(steps, routes, strict=True)):
        gate = f"{moved.control}-{number}"
        (closed := lab.shared / f"{gate}.closed").touch()
        run = "sojourn", "run", "--on", first, "--name", f"step{number}", "--", "env", f"GATE={gate}", *command
        client = lab.begin("h1", "sh", "-c", 'cd "$0" && exec "$@"', moved.path, *run, user=USER, text=True)
        until((lab.shared / f"{gate}.reached").exists, f"{command[0]} to get half way")
        if command[0] == "git":  # It is now writing to a pack that has been read-only from the start.
            until(lambda: moved.sh("find project -name 'tmp_pack*' ! -writable -size +0"), "the pack to arrive")
        for host in route:
            moved.move(f"step{number}", host, (WALKING,))
        closed.unlink()
        expected = local.call("env", f"GATE={local.control}", *command)
        assert (*client.communicate(timeout=120), client.returncode) == (expected, "", 0)

    def comparable(folder):  # These files record the inode numbers of others, their times, or the folder's own path.
        return [line for line in folder.tree("project") if not line.startswith(("('./.git/index", "('./.git/logs/"))]

    assert comparable(moved) == comparable(local)
    assert moved.sh("cd project; git fsck --strict 2>&1; git diff --stat; make -q; cat report") == "21 450015000\n"
    assert [lab.sh(host, "ls", "-A", HOME).stdout for host in ("h2", "h3")] == ["", ""]
