"""Three ways to take the stopwatch from h1 to h2, and the longest pause that it sees."""

import secrets
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sojourn_migrator.criu import installation
from tests.cluster.lab import Lab, until

STOPWATCH = Path(__file__).with_name("stopwatch.c")
Move = dict[str, Any]
Way = Callable[[Lab, list[str]], Move | None]
# The connection is made, and both shells and the receiving tar are running, before a baseline's freeze begins.
_RECEIVE = """
import os, socket, sys
server = socket.create_server(("", 7000))
print(flush=True)
os.dup2(server.accept()[0].detach(), 0)
os.execvp("sh", ["sh", "-c", sys.argv[1]])
"""


def by_sojourn(
    lab: Lab, command: list[str], route: tuple[str, str] = ("h1", "h2"), prefix: tuple[str, ...] = ()
) -> Move:
    # The job is typed on its first host, so that a host of the last release starts it by that release's rules.
    job = lab.sh(route[0], "sojourn", "run", "--detach", "--on", route[0], "--", *prefix, *command).stdout.strip()
    _await_start(lab, command)
    return lab.move(job, route[1], via=route[0])[0]


def by_checkpoint(lab: Lab, command: list[str]) -> None:
    """Checkpoint the command's task, which stays on h1."""
    job = lab.start(*command)
    _await_start(lab, command)
    lab.sh("h1", "sojourn", "checkpoint", job)
    for host in ("h1", "h2"):
        lab.sh(host, "sh", "-c", "rm /var/lib/sojourn/migrator/checkpoints/*")


def by_tar(lab: Lab, command: list[str]) -> None:
    _by_criu(lab, command, page_server=False)


def by_page_server(lab: Lab, command: list[str]) -> None:
    _by_criu(lab, command, page_server=True)


def _await_start(lab: Lab, command: list[str]) -> None:
    until((lab.shared / f"{command[2]}.ready").exists, "the stopwatch", 300)


def _by_criu(lab: Lab, command: list[str], *, page_server: bool) -> None:
    criu, images = shlex.join(installation.chosen().command), f"/dev/shm/{command[2]}"
    criu += " --tcp-established --network-lock skip" * ("connections" in command)
    # A high PID, which is free on the other host too.
    start = f"echo 30000 >/proc/sys/kernel/ns_last_pid; setsid {shlex.join(command)} <&- >&- 2>&- & echo $!"
    pid = lab.sh("h1", "sh", "-c", start).stdout.strip()
    _await_start(lab, command)
    serve = (
        f"{criu} page-server -d -D {images} --port 7001 -o server.log </dev/null >/dev/null 2>&1"
        if page_server
        else "true"
    )
    lab.sh("h2", "sh", "-c", f"mkdir {images} && {serve}")
    receiver = lab.begin("h2", "python3", "-c", _RECEIVE, f"tar -xC {images} && {criu} restore -d -D {images}")
    receiver.stdout.readline()
    to_server = "--page-server --address $(getent hosts h2 | cut -d' ' -f1) --port 7001" * page_server
    dump = f"{criu} dump -t {pid} -D {images} {to_server} && tar -cC {images} . >&3"
    lab.sh("h1", "bash", "-c", f"mkdir {images}; exec 3>/dev/tcp/h2/7000; sleep 0.1; {dump}")
    if receiver.wait(120):
        raise RuntimeError(f"the baseline's restore failed: {receiver.stderr.read()!r}")
    for host in ("h1", "h2"):
        lab.sh(host, "rm", "-r", images)


def pause_of(way: Way, lab: Lab, mib: int, *kind: str, program: str = "./stopwatch") -> tuple[float, Move | None]:
    name = secrets.token_hex(4)
    move = way(lab, [program, str(mib), name, *kind])
    (lab.shared / f"{name}.stop").touch()
    result = lab.shared / f"{name}.result"
    seconds = float(until(lambda: result.exists() and result.read_text(), "the stopwatch's result", 300))
    if seconds < 0:
        raise RuntimeError("the task's memory changed in the move")
    return seconds, move
