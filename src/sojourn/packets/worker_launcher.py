"""Starts and ends single workers, through the migrator on this host. Each call blocks."""

import os
import re
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sojourn.client import workdir
from sojourn.client.connection import TASK_SECONDS, Client
from sojourn.errors import SojournError
from sojourn.messages import commands, task_requests
from sojourn.model.signals import SignalAction, SignalRequest
from sojourn.model.tasks import PRIVATE_FOLDERS, Launch, TaskInfo, within
from sojourn.packets.frames import SECRET_VARIABLE
from sojourn.packets.listen_address import ListenAddress
from sojourn.packets.scaling_policy import WorkerLimits

_PROGRAM = "from sojourn.packets.worker import main; main()"
_PATIENCE_SECONDS = 10.0  # beyond the daemons' own


class WorkerLauncher:
    """Workers get the folder, environment and umask that the main program had when this was made."""

    def __init__(
        self, name: str | None, shown: tuple[str, ...], environment: Mapping[bytes, bytes], *, isolated: bool
    ) -> None:
        """An `isolated` worker's Python heeds none of the user's settings, which are meant for its commands."""
        self._folder = workdir.folder()
        self._name, self._shown, self._environment = name, tuple(map(os.fsencode, shown)), dict(environment)
        self._command = (sys.executable, "-I" if isolated else "-P", "-c", _PROGRAM)
        self._umask = int(re.findall(rb"Umask:\s*(\d+)", Path("/proc/self/status").read_bytes())[0], 8)

    @property
    def private_folder(self) -> str | None:
        """The working folder, if no other host has it."""
        return os.fsdecode(self._folder) if within(self._folder, PRIVATE_FOLDERS) else None

    def start(self, host: str | None, terms: WorkerLimits, mooring: ListenAddress, secret: bytes) -> TaskInfo:
        environment = {**self._environment, SECRET_VARIABLE.encode(): secret}
        arguments = tuple(map(os.fsencode, (*self._command, mooring.address, str(mooring.port))))
        launch = Launch(arguments, tuple(map(b"=".join, environment.items())), self._folder, self._umask)
        in_task, probe, task = mooring.segment is None, workdir.plant_probe(self._folder), None
        ask = commands.Submit(
            launch,
            None if in_task else self._name,
            host,
            probe=probe,
            memory_limit_bytes=terms.memory_bytes,
            attached=in_task,  # so the job's output and status stay the main program's own
            shown=self._shown,
            cpus=terms.cpus,
            hosts=terms.hosts,
        )
        try:
            with Client() as client:
                (task,) = client.call(ask, ask.seconds + _PATIENCE_SECONDS)
        finally:  # For a later start it stays, and the balancer has it removed.
            if probe and not (task and task.in_queue):
                workdir.remove_probe(self._folder, probe)
        return task


def kill(task: str) -> None:
    """The balancer keeps the order for a host that is silent."""
    notice = SignalRequest(int.from_bytes(os.urandom(7)), SignalAction.CANCEL, signal.SIGKILL, first_only=False)
    # It ends by itself too, once it finds its connection gone.
    with suppress(SojournError, OSError), Client() as client:
        client.call(commands.SignalJob(task.partition(".")[0], notice, (task,)), TASK_SECONDS)


def last_words(task: str) -> str:
    with suppress(SojournError), Client() as client:
        lines = b"".join(data for _, data in client.call(task_requests.ReadOutput(task)).pieces).strip().splitlines()
        return lines[-1].decode(errors="replace")[:500] if lines else ""
    return ""
