"""Starts a keeper from the charter on standard input. Standard output closes when it is ready, or says what failed."""

import asyncio
import encodings.idna  # noqa: F401  (the socket module would load it late, perhaps from a folder that is hidden by then)
import gc
import logging
import os
import sys

from sojourn.errors import SojournError, explain
from sojourn.rpc import envelope
from sojourn.system.cgroups import Cgroup
from sojourn_migrator.keeper import dns_relay, mounts
from sojourn_migrator.keeper.kept_task import KeptTask
from sojourn_migrator.keeper.plain_process import PlainProcessHandle
from sojourn_migrator.keeper.service import Service
from sojourn_migrator.linux import privileges, syscalls
from sojourn_migrator.messages.keeper import SOCKET
from sojourn_migrator.messages.keeper_config import KeeperConfig
from sojourn_migrator.native import programs


async def keep(charter: KeeperConfig, foundling: PlainProcessHandle | None) -> None:
    custody = KeptTask(charter)
    if foundling:  # its end is its parent's business
        custody.begin(foundling.pid, foundling.pid, asyncio.get_running_loop().create_future())
    else:
        dns_relay.relay(charter.network_fd)
    await asyncio.start_unix_server(Service(custody, foundling).connected, SOCKET)
    os.write(1, b"ready")
    os.dup2(2, 1)
    await custody.see_out()
    await asyncio.sleep(0.005)  # for the answer to a start that is already over
    os._exit(0)


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    charter = envelope.decode(sys.stdin.buffer.read(), KeeperConfig)
    Cgroup(charter.keeper_cgroup).enter()
    charter.criu.module("rpc_pb2")
    for name in (programs.CRIU_PRELOAD, programs.SEIZE):
        programs.copy_of(name)
    gc.freeze()
    foundling = PlainProcessHandle(charter.plain_process) if charter.plain_process else None
    syscalls.unshare(syscalls.CLONE_NEWNS | (0 if foundling else syscalls.CLONE_NEWPID))
    if os.fork():
        os._exit(0)
    os.setsid()
    os.umask(0o022)
    privileges.leave_keyring()
    os.chdir(charter.folder)
    mounts.make_areas()
    if not foundling:
        mounts.build(charter.spec, charter.network_fd, charter.names_file)
        mounts.bar(charter.barred_devices)
    asyncio.run(keep(charter, foundling))


if __name__ == "__main__":
    try:
        main()
    except (SojournError, OSError) as error:
        os.write(1, f"{explain(error)}.".encode(errors="replace"))
        os._exit(1)
