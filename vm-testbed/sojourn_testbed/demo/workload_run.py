"""Starts the demo's programs on one testbed, watches them, and collects their output."""

import asyncio
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from sojourn.errors import SojournError
from sojourn.messages.commands import LOCAL_SOCKET, ListHosts, ListMoves, ListTasks
from sojourn.model.hosts import HostInfo
from sojourn.model.moves import MoveInfo
from sojourn.model.tasks import TaskInfo
from sojourn.rpc.unix import UnixChannel
from sojourn_testbed.base import processes
from sojourn_testbed.base.layout import Layout
from sojourn_testbed.cluster import Cluster
from sojourn_testbed.demo.programs import Program

FIRST_HOST, USER = "h1", "user1"
FOLDER = f"/home/{USER}/results"  # Only the first host has this folder.
_REPLY_SECONDS = 10.0


class ClusterState(NamedTuple):
    """Holds what `sojourn hosts`, `ps --all` and `moves` would list at one moment."""

    hosts: tuple[HostInfo, ...]
    tasks: tuple[TaskInfo, ...]
    moves: tuple[MoveInfo, ...]

    @property
    def all_ended(self) -> bool:
        return bool(self.tasks) and all(task.ended for task in self.tasks)

    @property
    def seconds(self) -> float:
        """Return the time from the first task's start to the last task's end."""
        return max(task.ended_at or 0 for task in self.tasks) - min(task.started_at for task in self.tasks)

    def live_on(self, host: str) -> list[TaskInfo]:
        return [task for task in self.tasks if task.host == host and not task.ended]


def start(cluster: Cluster, programs: list[Program], *options: str) -> None:
    """Start the programs in a new folder in the user's home. Each writes its output to a file there."""

    def start_one(program: Program) -> None:
        run = ["sojourn", "run", "--detach", "--on", FIRST_HOST, "--name", program.name, *options, "--"]
        redirected = ["sh", "-c", 'exec "$@" >"$0"', program.output_file, *program.arguments]
        command = cluster.argv(FIRST_HOST, ["env", "-C", FOLDER, *run, *redirected], USER, as_owner=False)
        processes.check(command, f"start {program.name}")

    processes.check(cluster.argv(FIRST_HOST, ["mkdir", FOLDER], USER, as_owner=False), f"create {FOLDER}")
    with ThreadPoolExecutor(len(programs)) as threads:
        list(threads.map(start_one, programs))


def read_state(cluster: Cluster) -> ClusterState:
    """Ask the migrator for the hosts, tasks and moves.

    Running the three commands at each poll instead would use a good part of a core.
    """
    path = Path(f"/proc/{Layout(cluster.name).init_pid(FIRST_HOST)}/root{LOCAL_SOCKET}")

    async def query() -> ClusterState:
        channel = UnixChannel(f"The migrator on {FIRST_HOST}", *await asyncio.open_unix_connection(path))
        try:
            hosts = await channel.call(ListHosts(), _REPLY_SECONDS)
            tasks = await channel.call(ListTasks(ended=True), _REPLY_SECONDS)
            return ClusterState(hosts.hosts, tasks.tasks, await channel.call(ListMoves(), _REPLY_SECONDS))
        finally:
            channel.close()

    return asyncio.run(query())


def result(cluster: Cluster, program: Program) -> tuple[int, bytes, bytes]:
    """Return a program's exit status, the content of its file on the first host, and its standard error."""
    logs = _ask(cluster, FIRST_HOST, "sojourn", "logs", program.name)
    output = _ask(cluster, FIRST_HOST, "cat", f"{FOLDER}/{program.output_file}")
    for failed in (one for one in (logs, output) if one.returncode):
        problem = failed.stderr.decode(errors="replace").strip()
        raise SojournError(f"Could not read the output of {program.name}: {problem}")
    return _ask(cluster, FIRST_HOST, "sojourn", "wait", program.name).returncode, output.stdout, logs.stderr


def has_folder(cluster: Cluster, host: str) -> bool:
    return not _ask(cluster, host, "test", "-e", FOLDER).returncode


def _ask(cluster: Cluster, host: str, *words: str) -> subprocess.CompletedProcess[bytes]:
    command = cluster.argv(host, words, USER, as_owner=False)
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=processes.TIMEOUT_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        raise SojournError(f"`{' '.join(words)}` did not finish on {host}.") from None
