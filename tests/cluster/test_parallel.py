"""Debian's MPICH, Open MPI, PVM and Dask and conda-forge's newer MPIs, with every task moved in mid-run."""

import re
import secrets
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.cluster.lab import PROGRAMS, until

HOSTS = ("h1", "h2", "h3")
KINDS = ("mpich", "openmpi")
MODULES = ("mpich5", "openmpi5")  # These are in /opt/mpi, and a user has to put them on PATH.
MPIRUN = {kind: f"mpirun.{kind}" for kind in KINDS} | {kind: f"/opt/mpi/{kind}/bin/mpirun" for kind in MODULES}
BUILD = """
    for kind in mpich openmpi mpich5 openmpi5; do
        case $kind in *5) cc="/opt/mpi/$kind/bin/mpicc -Wl,-rpath,/opt/mpi/$kind/lib";; *) cc=mpicc.$kind;; esac
        $cc -o halo-$kind halo.c
        $cc -o world-$kind world.c
        $cc -o straggler-$kind straggler.c
    done
    /opt/mpi/mpich5/bin/mpicc_abi -Wl,-rpath,/opt/mpi/mpich5/lib -o world-abi world.c
    mpicc.mpich -o straggler.so -shared -fPIC straggler.c
    mpicc.mpich -o world.so -O2 -shared -fPIC world.c
    mpicc.mpich -o world-asan -fsanitize=address world.c
    cc -o world-static world.c -I /usr/include/$(cc -print-multiarch)/mpich -l:libmpich.a -lucp -lucs -lhwloc -lm
    mpif90.openmpi -o world-fortran world.f90
    cc -o probe probe.c
    cc -o farm farm.c -lpvm3
"""


@pytest.fixture(scope="module", autouse=True)
def programs(lab):
    subprocess.run(["cp", "-a", Path(__file__).parents[2] / ".venv/mpi", lab.shared], check=True)
    for host in HOSTS:
        lab.sh(host, "ln", "-s", lab.shared / "mpi", "/opt/mpi")
    for name in ("halo.c", "world.c", "world.f90", "straggler.c", "probe.c", "farm.c"):
        shutil.copyfile(PROGRAMS / name, lab.shared / name)
    lab.sh("h1", "env", "MPICH_CC=cc", "OMPI_CC=cc", "sh", "-ec", BUILD, umask=0o022)


def sojourn(kind):
    """Return the command as a user has it who has loaded that MPI's module."""
    if kind not in MODULES:
        return ("sojourn",)
    return "env", f"PATH=/opt/mpi/{kind}/bin:/usr/local/bin:/usr/bin", "sojourn"


def run_mpi(lab, *command, kind=None, ranks=2, user="user1", **options):
    return lab.sh("h1", *sojourn(kind), "run", "--mpi", "-n", str(ranks), "--", *command, user=user, **options)


class Job:
    def __init__(self, lab, options, *command, ready, kind=None):
        self._lab, self._gate = lab, secrets.token_hex(4)
        run = *sojourn(kind), "run", "--detach", *options, "--", *command, self._gate
        self.id = lab.sh("h1", *run, user="user1").stdout.strip()
        until(lambda: ready in lab.logs_of(self.id) or lab.show(self.id)["ended_at"], f"{self.id} to be ready")
        assert ready in lab.logs_of(self.id), lab.sh("h1", "sojourn", "logs", self.id).stderr

    def tasks(self):
        return self._lab.show(self.id)["tasks"]

    def move_every_task(self, mode="auto"):
        for task in self.tasks():
            host = HOSTS[(HOSTS.index(task["host"]) + 1) % 3]
            self._lab.sh("h1", "migrate", task["task"], host, "--mode", mode, user="user1")

    def finish(self, status=0):
        (self._lab.shared / self._gate).touch()
        self._lab.sh("h1", "sojourn", "wait", self.id, expect=status)
        until(
            lambda: not [pod for host in HOSTS for pod in self._lab.pods(host) if pod.name.startswith(self.id)],
            "its pods to go",
        )
        return sorted(self._lab.logs_of(self.id).splitlines())


def halo(lab, kind, ranks=3):
    return Job(lab, ("--mpi", "-n", str(ranks)), f"./halo-{kind}", "5", "1000", ready=f"set 0 of {ranks}", kind=kind)


@pytest.mark.parametrize("kind", KINDS + MODULES)
def test_mpi_with_every_rank_and_the_launcher_moved(lab, kind):
    undisturbed = halo(lab, kind).finish()
    assert sum("each time" in line for line in undisturbed) == 3
    job = halo(lab, kind)
    assert sorted(task["host"] for task in job.tasks()[1:]) == list(HOSTS)
    for mode in ("stop", "pre-copy"):
        job.move_every_task(mode)
    assert job.finish() == undisturbed


@pytest.mark.parametrize("kind", KINDS + MODULES)
def test_ranks_may_use_every_core(lab, kind):
    cores = lab.sh("h1", "sojourn", "run", "nproc").stdout.strip()
    done = run_mpi(lab, f"./world-{kind}", kind=kind)
    assert sorted(done.stdout.splitlines()) == [f"{rank} of 2 on {cores} cores" for rank in "01"]
    # Open MPI and the child that it forks both set that child's group, and it warns if the child has already gone on.
    assert [line for line in done.stderr.splitlines() if "Warning: setpgid" not in line] == []


@pytest.mark.parametrize(
    ("module", "kind", "helper"),
    [
        ("openmpi5", "openmpi", "/openmpi5/bin/prte"),
        ("mpich5", "mpich", "/mpich5/bin/hydra_pmi_proxy"),
        ("openmpi5", "mpich", "/usr/bin/hydra_pmi_proxy"),
    ],
)
def test_the_first_mpirun_on_path_of_the_programs_mpi_is_used(lab, module, kind, helper):
    job = Job(lab, ("--mpi",), f"./halo-{kind}", "1", "9", ready="set 0 of 1", kind=module)
    pods = [pod for host in HOSTS for pod in lab.pods(host) if pod.name.startswith(f"{job.id}.1")]
    running = [str(Path(f"/proc/{pid}/exe").readlink()) for pod in pods for pid in pod.processes()]
    assert [path for path in running if helper in path], running
    job.finish()


def python(script):
    return "/usr/bin/python3", "-c", f"from ctypes import *; {script}"


# Under "deaf", MPICH does not see Hydra's socket, just as an MPICH that is built for PMIx does not.
LAUNCHERS = {kind: (mpirun,) for kind, mpirun in MPIRUN.items()} | {"deaf": ("mpirun.mpich", "env", "-u", "PMI_FD")}
# Ways to reach an MPI library: the command, a launcher that fits (unless another test runs it), and one that does not.
PAIRS = {
    "open-mpi-4": (("./world-openmpi",), None, "mpich"),
    "open-mpi-4-under-5": (("env", "-u", "LD_LIBRARY_PATH", "./world-openmpi"), None, "openmpi5"),
    "open-mpi-5": (("./world-openmpi5", "thread"), "openmpi5", "mpich5"),
    "mpich-4-in-a-script": (("sh", "-c", "./world-mpich; exit"), "mpich5", "openmpi"),
    "mpich-5": (("./world-mpich5",), None, "deaf"),
    "standard-abi": (("./world-abi",), "mpich5", "deaf"),
    "mpich-session": (("./world-mpich5", "session"), "mpich5", "deaf"),
    "open-mpi-session": (("./world-openmpi5", "session"), "openmpi5", "mpich"),
    "fortran": (("./world-fortran",), "openmpi", "mpich"),
    "mpi4py": (python("from mpi4py.MPI import COMM_WORLD as w; print(f'{w.rank} of {w.size}')"), "openmpi", "mpich"),
    "dlopen": (python("w = CDLL('./world.so'); w.begin(); w.end()"), "mpich", "deaf"),
    "dlsym": (python("CDLL('libmpich.so.12').MPI_Init(None, None); CDLL('./world.so').end()"), "mpich", "deaf"),
    # The sanitizer finds the C library's functions with RTLD_NEXT, through the usher's dlsym().
    "sanitizer": (("env", "LSAN_OPTIONS=detect_leaks=0", "./world-asan"), "mpich", "deaf"),
}


def places(done):
    return sorted(re.findall(r"\d of \d", done.stdout))


@pytest.mark.parametrize("way", PAIRS)
def test_a_program_runs_only_under_a_launcher_that_fits(lab, way):
    command, fits, misfits = PAIRS[way]
    done = run_mpi(lab, *LAUNCHERS[misfits], *command, expect=125)
    assert done.stdout == ""
    assert re.search(r"mpirun does not fit \S+/libmpi\S+, so each process would run alone", done.stderr)
    if fits:
        assert places(run_mpi(lab, MPIRUN[fits], *command)) == ["0 of 2", "1 of 2"]


def test_open_mpi_5_joins_its_ranks_under_the_launcher_of_4(lab):
    assert places(run_mpi(lab, "./world-openmpi5")) == ["0 of 2", "1 of 2"]


def test_mpich_5_itself_refuses_the_launcher_of_open_mpi(lab):
    done = run_mpi(lab, MPIRUN["openmpi5"], "./world-mpich5", expect=16)
    assert (done.stdout, "unsupported PMI version" in done.stderr) == ("", True)


def test_a_static_mpich_runs_only_under_hydra(lab):
    done = run_mpi(lab, "mpirun.openmpi", "./world-static", expect=15)
    assert done.stdout == ""
    assert "the mpirun of Open MPI, which does not fit it" in done.stderr
    assert places(run_mpi(lab, "mpirun.mpich", "./world-static")) == ["0 of 2", "1 of 2"]


def test_a_single_rank_needs_no_launcher_that_fits(lab):
    assert places(run_mpi(lab, "mpirun.openmpi", "./world-mpich", ranks=1)) == ["0 of 1"]


def test_a_program_without_mpi_finds_none_and_keeps_its_own_preloaded_library(lab):
    script = "import os; print(hasattr(CDLL(None), 'MPI_Init'), os.environ['LD_PRELOAD'].split(':')[0])"
    run = "env", "LD_PRELOAD=libm.so.6", "sojourn", "run", "--mpi", *python(script)
    assert lab.sh("h1", *run, user="user1").stdout == "False libm.so.6\n"


@pytest.mark.parametrize("library", ["none", "local", "global"])
def test_dlsym_finds_the_same_functions_as_without_the_usher(lab, library):
    names = [f"{prefix}MPI_{name}" for prefix in ("", "P") for name in ("Init", "Init_thread", "Session_init")]
    names += ["ucp_worker_create", "ucp_disconnect_nb", "ucp_worker_destroy"]
    answer = "found" if library == "global" else "missing"
    expected = "".join(f"{name} {answer} {answer} {answer}\n" for name in names)
    assert lab.sh("h1", "./probe", library, *names, user="user1").stdout == expected
    assert run_mpi(lab, "./probe", library, *names, ranks=1).stdout == expected


def test_a_weak_reference_to_mpi_init_ends_the_program_with_advice_that_works(lab):
    assert "env -u LD_PRELOAD PROGRAM" in run_mpi(lab, "mpirun.openmpi", "./probe", ranks=1, expect=125).stderr
    assert run_mpi(lab, "env", "-u", "LD_PRELOAD", "./probe", ranks=1).stdout == "serial\n"


def test_open_mpi_for_a_user_whose_login_shell_is_tcsh(lab):
    for host in HOSTS:
        lab.sh(host, "usermod", "--shell", "/usr/bin/tcsh", "user2")
    for kind in ("openmpi", "openmpi5"):
        assert places(run_mpi(lab, f"./world-{kind}", kind=kind, user="user2")) == ["0 of 2", "1 of 2"]


@pytest.mark.parametrize(
    "command",
    [
        ("./straggler-mpich",),
        ("mpirun.mpich", *python("CDLL('./straggler.so').main()")),
        (MPIRUN["mpich5"], "./straggler-mpich5"),
    ],
    ids=["linked", "loaded", "mpich5"],
)
def test_mpich_ends_when_one_rank_finalizes_after_the_others(lab, command):
    done = run_mpi(lab, *command, ranks=3)
    assert (done.stdout, done.stderr) == ("out with 3\n" * 3, "")


@pytest.mark.parametrize("kind", KINDS + MODULES)
def test_a_whole_mpi_job_is_suspended_checkpointed_and_restored(lab, kind):
    job = halo(lab, kind, 2)
    lab.sh("h1", "sojourn", "suspend", job.id)
    assert {task["state"] for task in job.tasks()} == {"suspended"}
    for command in (
        ["resume"],
        ["checkpoint", "--stop"],
        ["restore"],
        ["checkpoint"],
        ["cancel", "--now"],
        ["restore", "--on", "h2"],
    ):
        lab.sh("h1", "sojourn", *command, job.id, user="user1")
    assert [line.rpartition(", ")[2] for line in job.finish() if line.startswith("rank")] == ["each time"] * 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_job_whose_launcher_is_killed_leaves_nothing_behind(lab, kind):
    job = halo(lab, kind, 2)
    lab.sh("h1", "sojourn", "signal", "KILL", f"{job.id}.0")
    lab.sh("h1", "sojourn", "wait", job.id, expect=137)
    job.finish(137)


@pytest.mark.parametrize("kind", MPIRUN)
def test_a_launcher_that_the_user_names_with_input_and_a_status(lab, kind):
    script = 'case "$PMI_RANK$OMPI_COMM_WORLD_RANK" in 0) read line; echo $line; exit 4;; esac'
    done = lab.sh("h1", "sojourn", "run", "--mpi", "-n", "2", MPIRUN[kind], "sh", "-c", script, input="in\n", expect=4)
    assert done.stdout.startswith("in\n")


@pytest.mark.parametrize("routing", ["default", "direct"])
def test_pvm_with_the_master_and_every_worker_moved(lab, routing):
    job = Job(lab, ("--pvm", "-n", "3"), "./farm", routing, ready="set with 3 workers")
    for _ in range(2):
        job.move_every_task()
    for command in (["checkpoint", "--stop"], ["restore"]):
        lab.sh("h1", "sojourn", *command, job.id, user="user1")
    assert job.finish(3) == ["0 wrong", *["a worker speaks"] * 3, "set with 3 workers"]


def test_dask_with_its_scheduler_workers_and_client_moved(lab):
    (lab.shared / "sums.py").write_text("""if True:
        import os, sys, time
        from distributed import Client
        def slow(number):
            time.sleep(0.02)
            return number * number
        with Client(f"{os.environ['SOJOURN_JOB']}-1:8786", timeout=120) as client:
            client.wait_for_workers(2)
            workers, sums = set(client.scheduler_info()["workers"]), set()
            while not os.path.exists(sys.argv[1]) or not sums:
                sums.add(client.submit(sum, client.map(slow, range(40), pure=False)).result())
                len(sums) == 1 and print(end="set ", flush=True)
            print(f"\\n{sums}", set(client.scheduler_info()["workers"]) == workers)
            client.shutdown()
    """)
    (lab.shared / "sums.py").chmod(0o644)
    script = """
        cli="python3 -m distributed.cli"
        sojourn run -d sh -c "$cli.dask_scheduler --no-dashboard --host \\$(hostname)" >/dev/null
        sojourn run -d -n 2 $cli.dask_worker --no-dashboard --nthreads 1 $SOJOURN_JOB-1:8786 >/dev/null
        python3 sums.py $0
    """
    job = Job(lab, (), "sh", "-c", script, ready="set")
    job.move_every_task()
    assert "{20540} True" in job.finish()


def test_rsh_starts_a_task_of_the_same_job_on_a_host(lab):
    script = "echo in | sojourn rsh h3 'echo $SOJOURN_JOB;' cat '; exit 5'; echo $? $SOJOURN_JOB"
    job, line, status, same = lab.sh("h1", "sojourn", "run", "sh", "-c", script, user="user1").stdout.split()
    assert (line, status, same, lab.show(f"{job}.1")["host"]) == ("in", "5", job, "h3")
    assert "no host 'h9'" in lab.sh("h1", "sojourn", "rsh", "h9", "true", expect=125).stderr


def test_bad_input_starts_nothing(lab):
    known = len(lab.ask("h1", "sojourn", "ps", "--all"))
    bare = ("env", "PATH=/usr/local/bin", "sojourn", "run")
    for command, status, words in (
        ((*bare, "--mpi", "./halo-mpich"), 125, "needs mpich, and there is no mpirun"),
        ((*bare, "--pvm", "./farm"), 125, "Install the package pvm"),
        (("sojourn", "run", "--mpi", "--pvm", "true"), 125, "Choose one"),
        (("sojourn", "run", "--mpi", "mpirun.mpich", "-np", "3", "true"), 125, "Leave out mpirun.mpich's -np"),
        (("sojourn", "run", "--mpi", "mpirun.openmpi", "--host=h2", "true"), 125, "Leave out mpirun.openmpi's --host"),
        ((*sojourn("openmpi5"), "run", "--mpi", "prterun", "true"), 125, "prterun belongs to another MPI"),
        (("sojourn", "run", "--mpi", "-n", "2", "./none"), 127, "./none: command not found"),
        (("sojourn", "run", "--mpi", "-n", "256", "--on", "h2", "./halo-mpich"), 125, "more than h2 can hold"),
    ):
        assert words in lab.sh("h1", *command, expect=status).stderr
    assert len(lab.ask("h1", "sojourn", "ps", "--all")) == known


COUNT = """if True:
    import os, signal, sys, time
    signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"signalled\\n"))
    os.write(1, b"set\\n")
    while not os.path.exists(sys.argv[1]): time.sleep(0.02)
"""


@pytest.mark.parametrize("way", [*(("--mpi", mpirun) for mpirun in MPIRUN.values()), ("--pvm", "env")])
def test_a_signal_reaches_each_rank_once_and_spares_the_launcher(lab, way):
    ranks = 2 if way[0] == "--mpi" else 1
    job = Job(lab, (way[0], "-n", "2"), way[1], "python3", "-c", COUNT, ready="set\n" * ranks)
    lab.sh("h1", "sojourn", "signal", "USR1", job.id)
    lab.await_output(job.id, "signalled\n" * ranks)
    assert {task["state"] for task in job.tasks()} == {"running"}
    assert job.finish() == ["set"] * ranks + ["signalled"] * ranks


@pytest.mark.parametrize("way", [("--mpi", "mpirun.mpich"), ("--mpi", "mpirun.openmpi"), ("--pvm", "env")])
@pytest.mark.parametrize("deed", [("signal", "INT"), ("cancel",)])
def test_an_interrupt_or_a_cancel_ends_every_task(lab, way, deed):
    job = Job(lab, (way[0], "-n", "2"), way[1], "python3", "-c", COUNT, ready="set")
    lab.sh("h1", "sojourn", *deed, job.id)
    assert lab.sh("h1", "sojourn", "wait", job.id, expect=None, timeout=20).returncode not in (0, 125)


def test_a_program_in_the_hosts_tmp(lab):
    script = "cp halo-mpich /tmp/halo; cd /tmp; sojourn run --mpi -n 2 -- ./halo 1 9"
    assert lab.sh("h1", "sh", "-c", script, user="user1").stdout.count("each time") == 2
