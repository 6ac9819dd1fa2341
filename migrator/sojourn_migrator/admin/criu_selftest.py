"""Tries a CRIU for real: a task with a live TCP connection goes from one pod to another, by a move's own machinery.

It runs as a process of its own, since each CRIU has its own pycriu, and in a network namespace of its own.
"""

import asyncio
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path
from subprocess import DEVNULL, PIPE

import msgspec

from sojourn.config.paths import STATE_FOLDER
from sojourn.config.schema import Config, LocalSection
from sojourn.errors import SojournError, explain
from sojourn.model.record import User
from sojourn.model.tasks import Launch, TaskSpec
from sojourn.system.cgroups import Cgroup
from sojourn_migrator.criu.installation import CriuInstallation
from sojourn_migrator.inspection import open_files
from sojourn_migrator.inspection.isolation import POD
from sojourn_migrator.linux import syscalls
from sojourn_migrator.messages import keeper
from sojourn_migrator.network.hosts_file import HostsFiles
from sojourn_migrator.network.overlay import Overlay
from sojourn_migrator.storage import spool
from sojourn_migrator.stream.packer import Packer
from sojourn_migrator.stream.unpacker import Unpacker
from sojourn_migrator.tasks.environment import PodEnvironment
from sojourn_migrator.tasks.handle import new_name
from sojourn_migrator.tasks.pod import Pod

FOLDER_PREFIX = ".trial-"
_SECONDS = 60.0
_PROGRAM = b"""
import socket, sys
listener = socket.create_server(("127.0.0.1", 0))
near = socket.create_connection(listener.getsockname())
far, _ = listener.accept()
near.sendall(b"before,")
print("ready", flush=True)
sys.stdin.read()
near.sendall(b"after")
near.close()
print(far.makefile().read())
"""


def failure_of(build: CriuInstallation) -> str | None:
    """What went wrong, or None if nothing did."""
    command = [sys.executable, "-I", "-m", __name__]
    # Only the trial can end its pods, so it outlives an interrupted caller. `subprocess.run` would kill it.
    with subprocess.Popen(command, stdin=PIPE, stdout=DEVNULL, stderr=PIPE, start_new_session=True) as trial:
        errors = trial.communicate(msgspec.json.encode(build))[1].decode(errors="replace")
    return errors.strip().rpartition("\n")[2] or "It failed." if trial.returncode else None


async def _try(environment: PodEnvironment) -> None:
    spec = TaskSpec("trial.0", None, User(0, 0, (), "root"), (), "192.0.2.2/24", 0.0)
    launch = Launch((os.fsencode(os.path.realpath(sys.executable)), b"-ISc", _PROGRAM), (), b"/", has_input=True)
    first, second = Pod(environment, new_name(spec.task)), Pod(environment, new_name(spec.task))
    try:
        async with asyncio.timeout(_SECONDS):
            await first.build(spec, first=True, barred_devices=())
            await first.call(keeper.StartCommand(launch))
            await first.call(keeper.AwaitOutput(0, _SECONDS), _SECONDS)
            await second.build(spec, first=False, barred_devices=())
            await second.call(keeper.PrepareRestore(), _SECONDS)
            await first.call(keeper.PrepareDump())
            dumped = await first.call(keeper.DumpTask(), _SECONDS)
            packer, unpacker = Packer(first.inside, environment.criu), Unpacker(second.inside, environment.criu)
            for part in (
                packer.before_freeze(),
                packer.after_dump(open_files.inspect(first.cgroup.processes(), spec, POD).host_pids),
            ):
                for pieces, payload in part:
                    unpacker.take(pieces, payload)
            unpacker.finish()
            await second.call(keeper.RestoreTask(dumped.runtime, unpacker.image_bytes), _SECONDS)
            await first.call(keeper.Commit())
            if never := await second.call(keeper.Resume()):
                raise SojournError(never)
            await second.call(keeper.WriteInput(0, b"", 0))
            await second.gone()
        output = b"".join(data for _, data in spool.read(second.folder / spool.FOLDER, 0)[0])
        if output != b"ready\nbefore,after\n":
            raise SojournError(f"The restored program went wrong, and printed {output[-200:]!r}.")
    finally:
        await first.destroy()
        await second.destroy()


def main() -> None:
    build = msgspec.json.decode(sys.stdin.buffer.read(), type=CriuInstallation)
    syscalls.unshare(syscalls.CLONE_NEWNET | syscalls.CLONE_NEWNS)
    syscalls.set_link("lo", up=True)  # CRIU probes TCP repair over its own loopback
    syscalls.mount("", "/", flags=syscalls.MS_SLAVE | syscalls.MS_REC)
    syscalls.mount("trial", "/run", "tmpfs")  # what this CRIU learns of the kernel must not mislead another
    root = Cgroup(f"sojourn-trial-{secrets.token_hex(4)}")
    config = Config(local=LocalSection("trial", (root / "pods").path, (root / "keepers").path))
    STATE_FOLDER.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=STATE_FOLDER, prefix=FOLDER_PREFIX) as folder:
            asyncio.run(
                _try(
                    PodEnvironment(
                        Path(folder), lambda: config, build, Overlay(config.network, connected=False), HostsFiles()
                    )
                )
            )
    finally:
        root.remove()


if __name__ == "__main__":
    try:
        main()
    except TimeoutError:
        sys.exit(f"The trial did not finish within {_SECONDS:g} s.")
    except (SojournError, OSError) as error:
        sys.exit(f"{explain(error)}.")
