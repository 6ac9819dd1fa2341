"""What the source of a move or a checkpoint asks of a pod's clients, and which files keep a task on its home."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from sojourn.errors import SojournError
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.tasks import innermost_folder
from sojourn.rpc import envelope
from sojourn_migrator.home import control
from sojourn_migrator.inspection.open_files import OpenResources
from sojourn_migrator.linux.process_info import link_target
from sojourn_migrator.messages.file_view import FileView
from sojourn_migrator.messages.files import Access
from sojourn_migrator.refusal import Refusal

R = TypeVar("R")
REACH_SECONDS, _SYNC_SECONDS = 5.0, 20.0


async def _call(pod_folder: Path, view: FileView, server: str, request: envelope.Call[R], seconds: float) -> R:
    try:
        return await control.call(pod_folder / control.client_socket(view, server), request, seconds)
    except SojournError:
        raise Refusal([silent_server(view, server)]) from None


async def reach(pod_folder: Path, view: FileView, server: str) -> None:
    """Wait until a server has answered the pod's client, and refuse the move if it does not."""
    await _call(pod_folder, view, server, control.ReachHome(), REACH_SECONDS)


async def sync(pod_folder: Path, view: FileView) -> None:
    """Wait until the task's changes to served files are on disk."""
    for server in view.servers:
        await _call(pod_folder, view, server, control.ReachHome(sync=True), _SYNC_SECONDS)


async def use_marks(pod_folder: Path, view: FileView, marks: tuple[int, int]) -> None:
    for server in view.servers:
        await _call(pod_folder, view, server, control.UseMarks(marks), _SYNC_SECONDS)


async def follow_renames(pod_folder: Path, view: FileView, server: str, keeper_pid: int) -> None:
    """Look up the new paths of folders that others have renamed, so that /proc and CRIU show those paths."""
    for path in await _call(pod_folder, view, server, control.FindRenamedFolders(), REACH_SECONDS):
        await asyncio.to_thread(os.path.lexists, b"/proc/%d/root%s" % (keeper_pid, path))


def direct_watches(paths: set[bytes], view: FileView, resources: OpenResources) -> tuple[bytes, ...]:
    """On the home, return one watched path for each mount. A file that the task itself writes does not count."""
    paths = paths - {file.path for file in resources.files if file.access is Access.WRITE}
    return tuple({innermost_folder(path, view.folders): path for path in sorted(paths, reverse=True)}.values())


def silent_server(view: FileView, server: str) -> Reason:
    if server == view.host:
        problem = f"The server of its files on {server} does not answer."
        return Reason(ReasonCode.HOME_SILENT, f"{problem} See whether a share hangs, or the balancer is down.")
    problem = f"It uses files of its home {server}, which does not answer {view.host}."
    return Reason(ReasonCode.HOME_SILENT, f"{problem} It can move once {server} does.")


def servers_in_use(host_pids: list[int], view: FileView) -> set[str]:
    """Return the servers of the files that processes have open or mapped, or work in. No server is asked."""
    paths = set[bytes]()
    for pid in host_pids:
        with suppress(OSError):
            paths.update(
                link_target(pid, link) for link in ("cwd", *(f"fd/{n}" for n in os.listdir(f"/proc/{pid}/fd")))
            )
            paths.update(
                b"/" + line.partition(b" /")[2] for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines()
            )
    return {server for server in map(view.server_of, paths) if server}
