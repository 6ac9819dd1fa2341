"""The fork server of keepers, whose argument is the CRIU that they run.

Each keeper gets a socket. There it reads the descriptors of its log and its network, and then its `KeeperConfig`. It
writes "ready" or an error message, and closes the socket.
"""

import asyncio

# The socket module would import this codec late, when a mount of the pod may hide its folder.
import encodings.idna  # noqa: F401
import importlib
import logging
import os
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from sojourn.errors import SojournError, explain
from sojourn.rpc import envelope
from sojourn.system.cgroups import Cgroup
from sojourn_migrator.criu.installation import CriuInstallation
from sojourn_migrator.home.pod_mounts import ServedFolders
from sojourn_migrator.host_writes.watcher import separate_system_folders
from sojourn_migrator.keeper import dns_relay, mounts, own_modules
from sojourn_migrator.keeper.dump import TaskDump
from sojourn_migrator.keeper.kept_task import KeptTask
from sojourn_migrator.keeper.plain_process import PlainProcessDump, PlainProcessHandle
from sojourn_migrator.keeper.service import KeeperService
from sojourn_migrator.linux import fork_server, privileges, syscalls
from sojourn_migrator.messages.keeper import SCRATCH, SOCKET
from sojourn_migrator.messages.keeper_config import KeeperConfig
from sojourn_migrator.native import programs


async def _keep_pod(config: KeeperConfig, served: ServedFolders | None) -> None:
    task = KeptTask(config)
    for pid in served.client_pids if served else ():
        task.children.watch(pid).add_done_callback(lambda _: _give_up(task))
    dns_relay.start(config.network_fd)
    await _serve(task, KeeperService(task, TaskDump))


def _give_up(task: KeptTask) -> None:
    """End the pod without an exit status, because the client of home files has died. The task would get I/O errors."""
    logging.error("The client of home files has ended, so the task is lost.")
    task.cgroup.kill()
    os._exit(1)


def _mount(config: KeeperConfig) -> ServedFolders | None:
    """Give the pod its view of files, and return its served folders if it has any."""
    spec, view = config.spec, config.view
    served = None
    if view and view.servers:
        if any(view.serves(os.fsencode(os.path.realpath(part))) for part in config.criu.command if part[0] == "/"):
            problem = f"The files of {view.home.host} would cover {config.criu.command[0]}, which {view.host} needs."
            raise SojournError(f"{problem} Install CRIU on {view.host} in a local system folder")
        own_modules.keep_importable(view.serves, Path.cwd() / SCRATCH / "modules")
        served = ServedFolders(view, spec.user.uid)
        served.replace_root()
        spec = replace(spec, bound_folder=None)  # That folder is the home's, and not this host's.
    elif view:
        separate_system_folders(view)
    mounts.mount_pod(spec, config.network_fd, config.hosts_file)
    mounts.hide_devices(config.blocked_devices)
    if served:
        served.mount_bound_folder()
    return served


async def _keep_plain_process(config: KeeperConfig, process: PlainProcessHandle) -> None:
    task = KeptTask(config)
    # The exit status never arrives, because only the process's own parent can wait for it.
    task.begin(process.pid, process.pid, asyncio.get_running_loop().create_future())
    await _serve(task, KeeperService(task, partial(PlainProcessDump, process=process)))


async def _serve(task: KeptTask, service: KeeperService) -> None:
    """Answer the migrator's requests until the task has ended, and then exit."""
    await asyncio.start_unix_server(service.serve_connection, SOCKET)
    os.write(1, b"ready")
    os.dup2(2, 1)
    await task.wait_and_record_exit()
    await asyncio.sleep(0.001)  # If the command ended at once, the reply to `Start` has yet to be sent.
    service.hang_up()
    os._exit(0)


def _detach(folder: str, namespaces: int) -> None:
    """Continue as a daemon in new namespaces, with the pod's folder as the working folder."""
    syscalls.unshare(namespaces)
    if os.fork():
        os._exit(0)
    os.setsid()
    os.umask(0o022)
    privileges.join_new_keyring()
    os.chdir(folder)
    mounts.create_folders()


def _receive_config() -> KeeperConfig:
    """Read the request. Afterwards its socket is standard output, and the keeper's log is standard error."""
    with socket.socket(fileno=os.dup(0)) as connection, open(os.devnull) as nothing:
        log_fd, network_fd = socket.recv_fds(connection, 1, 2, socket.MSG_CMSG_CLOEXEC)[1]
        for number, fd in enumerate((nothing.fileno(), connection.fileno(), log_fd)):
            os.dup2(fd, number)
        os.close(log_fd)
        config = envelope.decode(b"".join(iter(lambda: connection.recv(1 << 16), b"")), KeeperConfig)
    return replace(config, network_fd=network_fd)


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # The fork server ignores it.
    os.setsid()
    config = _receive_config()
    Cgroup(config.keeper_cgroup).enter()
    if config.plain_process:
        process = PlainProcessHandle(config.plain_process)
        _detach(config.folder, syscalls.CLONE_NEWNS)
        asyncio.run(_keep_plain_process(config, process))
    else:
        _detach(config.folder, syscalls.CLONE_NEWNS | syscalls.CLONE_NEWPID)
        asyncio.run(_keep_pod(config, _mount(config)))


def _prepare_for_all(criu: CriuInstallation) -> None:
    """Do in the fork server what every keeper would otherwise do, so that they share its time and its memory."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    criu.module("rpc_pb2")
    with suppress(OSError):  # A host without libfuse starts no pod that needs the client.
        importlib.import_module("sojourn_migrator.home.client.process")
    for name in (programs.CRIU_PRELOAD, programs.SEIZE):
        programs.memfd_of(name)
    msgspec.msgpack.Decoder(KeeperConfig)


if __name__ == "__main__":
    _prepare_for_all(msgspec.json.decode(sys.argv[1], type=CriuInstallation))
    try:
        if fork_server.fork_for_each_request():
            main()
    except (SojournError, OSError) as error:
        os.write(1, f"{explain(error)}.".encode(errors="replace"))
        os._exit(1)
