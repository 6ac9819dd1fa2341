"""One run of the programs on one testbed: starting them, watching them, and collecting what they wrote."""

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
_ANSWER_SECONDS = 10.0


class Sight(NamedTuple):
    """What `sojourn hosts`, `ps --all` and `moves` would list."""

    hosts: tuple[HostInfo, ...]
    tasks: tuple[TaskInfo, ...]
    moves: tuple[MoveInfo, ...]

    @property
    def over(self) -> bool:
        return bool(self.tasks) and all(task.ended for task in self.tasks)

    @property
    def seconds(self) -> float:
        """From the first start to the last end."""
        return max(task.ended_at or 0 for task in self.tasks) - min(task.started_at for task in self.tasks)

    def live_on(self, host: str) -> list[TaskInfo]:
        return [task for task in self.tasks if task.host == host and not task.ended]


def start(cluster: Cluster, programs: list[Program], *options: str) -> None:
    def start_one(program: Program) -> None:
        run = ["sojourn", "run", "--detach", "--on", FIRST_HOST, "--name", program.name, *options, "--"]
        command = cluster.argv(FIRST_HOST, run + program.arguments, USER, as_owner=False)
        processes.check(command, f"start {program.name}")

    with ThreadPoolExecutor(len(programs)) as threads:
        list(threads.map(start_one, programs))


def look(cluster: Cluster) -> Sight:
    """Asks the migrator as the commands do. Starting three of those at each look would take a good part of a core."""
    path = Path(f"/proc/{Layout(cluster.name).init_pid(FIRST_HOST)}/root{LOCAL_SOCKET}")

    async def ask() -> Sight:
        channel = UnixChannel(f"The migrator on {FIRST_HOST}", *await asyncio.open_unix_connection(path))
        try:
            hosts = await channel.call(ListHosts(), _ANSWER_SECONDS)
            tasks = await channel.call(ListTasks(ended=True), _ANSWER_SECONDS)
            return Sight(hosts.hosts, tasks.tasks, await channel.call(ListMoves(), _ANSWER_SECONDS))
        finally:
            channel.close()

    return asyncio.run(ask())


def result(cluster: Cluster, program: Program) -> tuple[int, bytes, bytes]:
    """Exit status, output and errors."""

    def sojourn(verb: str) -> subprocess.CompletedProcess[bytes]:
        command = cluster.argv(FIRST_HOST, ["sojourn", verb, program.name], USER, as_owner=False)
        try:
            return subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=processes.PATIENCE_SECONDS, check=False
            )
        except subprocess.TimeoutExpired:
            raise SojournError(f"`sojourn {verb} {program.name}` did not finish.") from None

    logs = sojourn("logs")
    if logs.returncode:
        raise SojournError(
            f"Could not read the output of {program.name}: {logs.stderr.decode(errors='replace').strip()}"
        )
    return sojourn("wait").returncode, logs.stdout, logs.stderr
