"""The self-test of a CRIU: moves a task with a live TCP connection from one pod to another, as a real move does.

The test runs in a process of its own, because each CRIU has its own pycriu, and in a network namespace of its own.
"""

import asyncio
import os
import secrets
import subprocess
import sys
import tempfile
from itertools import chain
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
from sojourn_migrator.tasks.handle import new_pod_name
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


def failure_of(criu: CriuInstallation) -> str | None:
    """Run the self-test, and return what went wrong, or None if it passed."""
    command = [sys.executable, "-I", "-m", __name__]
    # Only the test's process can end its pods, so it must outlive an interrupted caller.
    # `subprocess.run` would kill it.
    with subprocess.Popen(command, stdin=PIPE, stdout=DEVNULL, stderr=PIPE, start_new_session=True) as process:
        errors = process.communicate(msgspec.json.encode(criu))[1].decode(errors="replace")
    return errors.strip().rpartition("\n")[2] or "The self-test failed." if process.returncode else None


async def _move_between_pods(environment: PodEnvironment) -> None:
    spec = TaskSpec("trial.0", None, User(0, 0, (), "root"), (), "192.0.2.2/24", 0.0)
    launch = Launch((os.fsencode(os.path.realpath(sys.executable)), b"-ISc", _PROGRAM), (), b"/", has_input=True)
    first, second = Pod(environment, new_pod_name(spec.task)), Pod(environment, new_pod_name(spec.task))
    try:
        async with asyncio.timeout(_SECONDS):
            await first.build(spec, first=True, blocked_devices=())
            await first.call(keeper.StartCommand(launch))
            await first.call(keeper.AwaitOutput(0, _SECONDS), _SECONDS)
            await second.build(spec, first=False, blocked_devices=())
            await second.call(keeper.PrepareRestore(), _SECONDS)
            await first.call(keeper.PrepareDump())
            dumped = await first.call(keeper.DumpTask(), _SECONDS)
            packer = Packer(first.inner_folder, environment.criu)
            unpacker = Unpacker(second.inner_folder, environment.criu)
            host_pids = open_files.inspect(first.cgroup.processes(), spec, POD).host_pids
            for pieces, payload in chain(packer.before_freeze(), packer.after_dump(host_pids)):
                unpacker.take(pieces, payload)
            unpacker.finish()
            await second.call(keeper.RestoreTask(dumped.runtime, unpacker.image_bytes), _SECONDS)
            await first.call(keeper.Commit())
            if problem := await second.call(keeper.Resume()):
                raise SojournError(problem)
            await second.call(keeper.WriteInput(0, b"", 0))
            await second.await_keeper_exit()
        output = b"".join(data for _, data in spool.read(second.folder / spool.FOLDER, 0)[0])
        if output != b"ready\nbefore,after\n":
            raise SojournError(f"The restored program went wrong, and printed {output[-200:]!r}.")
    finally:
        await first.destroy()
        await second.destroy()


def main() -> None:
    criu = msgspec.json.decode(sys.stdin.buffer.read(), type=CriuInstallation)
    syscalls.unshare(syscalls.CLONE_NEWNET | syscalls.CLONE_NEWNS)
    syscalls.set_link("lo", up=True)  # CRIU tests for TCP repair over its own loopback.
    syscalls.mount("", "/", flags=syscalls.MS_SLAVE | syscalls.MS_REC)
    syscalls.mount("trial", "/run", "tmpfs")  # CRIU caches kernel facts here, which must not mislead another CRIU.
    root = Cgroup(f"sojourn-trial-{secrets.token_hex(4)}")
    config = Config(local=LocalSection("trial", (root / "pods").path, (root / "keepers").path))
    STATE_FOLDER.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=STATE_FOLDER, prefix=FOLDER_PREFIX) as folder:
            overlay = Overlay(config.network, connected=False)
            asyncio.run(_move_between_pods(PodEnvironment(Path(folder), lambda: config, criu, overlay, HostsFiles())))
    finally:
        root.remove()


if __name__ == "__main__":
    try:
        main()
    except TimeoutError:
        sys.exit(f"The self-test did not finish within {_SECONDS:g} s.")
    except (SojournError, OSError) as error:
        sys.exit(f"{explain(error)}.")
