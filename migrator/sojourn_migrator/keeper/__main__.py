"""Starts a keeper from the charter on standard input. Standard output closes when it is ready, or says what failed."""

import asyncio
import encodings.idna  # noqa: F401  (the socket module would load it late, perhaps from a folder that is hidden by then)
import gc
import logging
import os
import sys
from functools import partial

from sojourn.errors import SojournError, explain
from sojourn.rpc import envelope
from sojourn.system.cgroups import Cgroup
from sojourn_migrator.keeper import dns_relay, mounts
from sojourn_migrator.keeper.dump import Dump
from sojourn_migrator.keeper.kept_task import KeptTask
from sojourn_migrator.keeper.plain_process import PlainProcessHandle, StrayDump
from sojourn_migrator.keeper.service import Service
from sojourn_migrator.linux import privileges, syscalls
from sojourn_migrator.messages.keeper import SOCKET
from sojourn_migrator.messages.keeper_config import KeeperConfig
from sojourn_migrator.native import programs


async def _keep_pod(charter: KeeperConfig) -> None:
    custody = KeptTask(charter)
    dns_relay.relay(charter.network_fd)
    await _serve(custody, Service(custody, Dump))


async def _keep_plain_process(charter: KeeperConfig, process: PlainProcessHandle) -> None:
    custody = KeptTask(charter)
    # The exit status never arrives, because only the process's own parent can wait for it.
    custody.begin(process.pid, process.pid, asyncio.get_running_loop().create_future())
    await _serve(custody, Service(custody, partial(StrayDump, process=process)))


async def _serve(custody: KeptTask, service: Service) -> None:
    await asyncio.start_unix_server(service.connected, SOCKET)
    os.write(1, b"ready")
    os.dup2(2, 1)
    await custody.see_out()
    await asyncio.sleep(0.005)  # for the answer to a start that is already over
    os._exit(0)


def _detach(folder: str, namespaces: int) -> None:
    """Continue as a daemon in new namespaces, with the pod's folder as the working folder."""
    syscalls.unshare(namespaces)
    if os.fork():
        os._exit(0)
    os.setsid()
    os.umask(0o022)
    privileges.leave_keyring()
    os.chdir(folder)
    mounts.make_areas()


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    charter = envelope.decode(sys.stdin.buffer.read(), KeeperConfig)
    Cgroup(charter.keeper_cgroup).enter()
    charter.criu.module("rpc_pb2")
    for name in (programs.CRIU_PRELOAD, programs.SEIZE):
        programs.copy_of(name)
    gc.freeze()
    if charter.plain_process:
        process = PlainProcessHandle(charter.plain_process)
        _detach(charter.folder, syscalls.CLONE_NEWNS)
        asyncio.run(_keep_plain_process(charter, process))
    else:
        _detach(charter.folder, syscalls.CLONE_NEWNS | syscalls.CLONE_NEWPID)
        mounts.build(charter.spec, charter.network_fd, charter.names_file)
        mounts.bar(charter.barred_devices)
        asyncio.run(_keep_pod(charter))


if __name__ == "__main__":
    try:
        main()
    except (SojournError, OSError) as error:
        os.write(1, f"{explain(error)}.".encode(errors="replace"))
        os._exit(1)
