"""A task's use of its home on h1: at home beside no Sojourn, and on h2 beside the link, sshfs and a shared folder.

sshfs runs on h2 as the same user and at its default settings, with OpenSSH's sshd on h1. A second row, which has no
target, spares it ssh and the encryption by `directport`. Each run has a new mount, as each task has, and the clock
starts once the mount has answered.
"""

import shutil
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness import Result, a_testbed
from sojourn.text import GIB, MIB
from sojourn_testbed.base.layout import address_of
from tests.cluster.lab import Lab

USER, HOME = "user1", "/home/user1"
PAIRS_AT_HOME, RUNS_AWAY, SLOW_RUNS_AWAY, JOURNEYS = 30, 7, 3, 7
SSH_PORT, SFTP_PORT, LINK_BYTES_PER_SECOND = 2222, 2223, 1e9 / 8
_SSHD = Path(__file__).parents[1] / ".venv/sshd"
_MOUNT_POINT = "/var/tmp/sshfs"

# sshfs has neither the home's inode numbers nor its change times. By default, git would then read every file again.
# sshfs also refuses a link that leads out of its mount, so the venv has a copy of Python.
_PREPARE = """
mkdir tree; python3 -c '
import os, random
dice = random.Random(1)
for number in range(5000):
    os.makedirs(folder := f"tree/{number // 500}/{number // 50 % 10}", exist_ok=True)
    open(f"{folder}/{number}.txt", "w").write(dice.randbytes(dice.randrange(100, 4000)).hex())'
find tree -exec touch -d yesterday {} +; tar -cf tree.tar tree
cd tree; git init -qb main; git config core.checkStat minimal; git config core.trustctime false
git add -A; git -c user.name=A -c user.email=a@example.org commit -qm First; git gc -q; cd ..
/usr/bin/python3 -m venv --copies --without-pip venv
cp -r /usr/lib/python3/dist-packages/numpy venv/lib/*/site-packages
venv/bin/python -m compileall -q venv/lib
"""
_AWAY = {
    "unpacking 5,000 small files": "mkdir new; tar -xf tree.tar -C new",
    "`git status` of 5,000 files": "cd tree; changes=$(git status --porcelain); test -z $changes",
    "importing NumPy from a venv": "venv/bin/python -c 'import numpy, sys; assert sys.prefix in numpy.__file__'",
}
_AT_HOME = (
    "mkdir new; tar -xf tree.tar -C new; diff -r -x .git tree new/tree; git -C tree status --porcelain; rm -r new"
)
_TIMER = """
import os, subprocess, sys, time
os.listdir(sys.argv[1])
began = time.perf_counter()
subprocess.run(["sh", "-ec", sys.argv[2]], cwd=sys.argv[1], check=True)
print(time.perf_counter() - began)
"""
_SFTP_LISTENER = """
import socket, subprocess, sys
listener = socket.create_server((sys.argv[1], int(sys.argv[2])))
print(flush=True)
while connection := listener.accept()[0]:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    subprocess.Popen("/usr/lib/openssh/sftp-server", stdin=connection, stdout=connection)
    connection.close()
"""
# It appends to one of its files every 20 ms, and prints the end and the length of each pause.
_HOLDER = """
import itertools, os, sys, time
os.mkdir(sys.argv[1]), os.chdir(sys.argv[1])
for number in range(100):
    open(str(number), "w").write("text")
files = [open(str(number), "ab" if number % 2 else "rb", 0) for number in range(100)]
print("0 0", flush=True)
last = time.time()
for step in itertools.count():
    time.sleep(0.002)
    if step % 10 == 0:
        files[step // 10 % 50 * 2 + 1].write(b"more")
    if (now := time.time()) - last > 0.01:
        print(now, now - last, flush=True)
    last = now
"""


def _seconds(lab: Lab, script: str, *, on: str | None) -> float:
    """Time a script in the home. It runs as a task on a host, or else on h1 without Sojourn."""
    launcher = ("sojourn", "run", "--on", on, "--") if on else ()
    return float(lab.sh("h1", *launcher, "python3", "-c", _TIMER, HOME, script, user=USER).stdout)


def _seconds_by_sshfs(lab: Lab, script: str, options: str) -> float:
    lab.sh("h2", "sshfs", "-o", options, f"{address_of('h1')}:{HOME}", _MOUNT_POINT, user=USER)
    try:
        return float(lab.sh("h2", "python3", "-c", _TIMER, _MOUNT_POINT, script, user=USER).stdout)
    finally:
        lab.sh("h2", "umount", _MOUNT_POINT)


@contextmanager
def _sftp_servers(lab: Lab) -> Iterator[dict[str, str]]:
    """Run sshd and a bare sftp-server on h1, and yield sshfs's options for each."""
    if not _SSHD.exists():
        raise SystemExit(f"{_SSHD} is missing. Run `make .venv/sshd`.")
    folder, address = lab.shared / "sshd", address_of("h1")
    shutil.copytree(_SSHD, folder, symlinks=True)
    lab.sh("h1", "sh", "-ec", "mkdir keys; ssh-keygen -q -t ed25519 -N '' -f keys/key", user=USER)
    lab.sh("h2", "mkdir", _MOUNT_POINT, user=USER)
    key, known = lab.shared / "keys/key", lab.shared / "keys/known"
    known.write_text(f"[{address}]:{SSH_PORT} {key.with_suffix('.pub').read_text()}")
    settings = f"ListenAddress {address}:{SSH_PORT}\nHostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\n"
    (folder / "config").write_text(f"{settings}PidFile none\nSubsystem sftp /usr/lib/openssh/sftp-server\n")
    libraries = f"LD_LIBRARY_PATH={next(folder.rglob('libwrap.so.0')).parent}"
    sshd = lab.begin("h1", "env", libraries, f"{folder}/usr/sbin/sshd", "-De", "-f", f"{folder}/config", user=USER)
    listener = lab.begin("h1", "python3", "-c", _SFTP_LISTENER, address, str(SFTP_PORT), user=USER)
    try:
        assert b"listening" in (said := sshd.stderr.readline()), said
        listener.stdout.readline()
        over_ssh = f"port={SSH_PORT},IdentityFile={key},UserKnownHostsFile={known}"
        yield {"sshfs": over_ssh, "sshfs without ssh": f"directport={SFTP_PORT}"}
    finally:
        sshd.terminate()
        listener.terminate()


def _at_home(lab: Lab) -> Result:
    ratios = []
    for pair in range(PAIRS_AT_HOME):
        took = {on: _seconds(lab, _AT_HOME, on=on) for on in ("h1", None)[:: 1 if pair % 2 else -1]}
        ratios.append(took["h1"] / took[None])
    low, median, high = statistics.quantiles(ratios)
    detail = f"Median of {PAIRS_AT_HOME} pairs, with quartiles {low:.3f} and {high:.3f}"
    return Result("file work at home, beside no Sojourn", median, 1.02, "x", detail)


def _beside_sshfs(lab: Lab) -> Iterator[Result]:
    with _sftp_servers(lab) as baselines:
        for what, script in _AWAY.items():
            took: dict[str, list[float]] = {way: [] for way in ("Sojourn", *baselines)}
            for way in list(took) * (SLOW_RUNS_AWAY if "tar" in script else RUNS_AWAY):
                options = baselines.get(way)
                took[way].append(_seconds_by_sshfs(lab, script, options) if options else _seconds(lab, script, on="h2"))
                lab.sh("h1", "rm", "-rf", f"{HOME}/new")
            for way in baselines:
                yield _ratio(f"{what}, beside {way}", took["Sojourn"], took[way], 1.0 if way == "sshfs" else None)


def _streaming(lab: Lab) -> Iterator[Result]:
    lab.throttle("h2", "1gbit")
    blocks = f"bs={MIB} count={GIB // MIB} status=none"
    for what, ends in (("writing", "if=/dev/zero of=large conv=fsync"), ("reading", "if=large of=/dev/null")):
        seconds = _seconds(lab, f"dd {ends} {blocks}", on="h2")
        share, detail = 100 * GIB / seconds / LINK_BYTES_PER_SECOND, f"One run of {seconds:.2f} s"
        yield Result(f"{what} 1 GiB at 1 Gbit/s", share, 85, "% of the link", detail, at_least=True)
    lab.throttle("h2", "off")
    lab.sh("h1", "rm", f"{HOME}/large")


def _freezes(lab: Lab) -> Iterator[Result]:
    route = {"h2": "from home", "h3": "between two other hosts", "h1": "to home"}
    jobs = [lab.start("python3", "-c", _HOLDER, f"{folder}/held", user=USER) for folder in (HOME, lab.shared)]
    spans: dict[tuple[str, str], list[tuple[float, float]]] = {(job, host): [] for job in jobs for host in route}
    for job in jobs:
        lab.await_output(job, "0 0")
    for _ in range(JOURNEYS + 1):
        for host in route:
            for job in jobs:
                began = time.time()
                lab.sh("h1", "migrate", job, host, user=USER)
                time.sleep(0.1)
                spans[job, host].append((began, time.time()))
    pauses = {job: [tuple(map(float, line.split())) for line in lab.logs_of(job).splitlines()] for job in jobs}
    for job in jobs:
        lab.sh("h1", "sojourn", "cancel", job)

    def longest(job: str, host: str) -> list[float]:
        """Leave out the first journey, in which CRIU probes each host's kernel."""
        return [max(pause for at, pause in pauses[job] if began < at < end) for began, end in spans[job, host][1:]]

    for host, words in route.items():
        what = f"freeze {words} with 100 home files open, beside shared ones"
        yield _ratio(what, longest(jobs[0], host), longest(jobs[1], host), 1.25)


def _ratio(what: str, ours: list[float], theirs: list[float], target: float | None) -> Result:
    first, second = statistics.median(ours), statistics.median(theirs)
    detail = f"Medians of {len(ours)}: {first * 1000:.0f} ms and {second * 1000:.0f} ms"
    return Result(what, first / second, target, "x", detail)


def run() -> Iterator[Result]:
    with a_testbed() as lab:
        lab.sh("h1", "sh", "-ec", f"cd {HOME}; {_PREPARE}", user=USER)
        yield _at_home(lab)
        yield from _streaming(lab)
        yield from _beside_sshfs(lab)
        yield from _freezes(lab)
