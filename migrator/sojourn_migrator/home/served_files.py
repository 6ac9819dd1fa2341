"""What the source of a move or a checkpoint asks of a pod's client, and which files keep a task on its home."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

from sojourn.errors import SojournError
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.tasks import innermost_folder
from sojourn_migrator.home import control
from sojourn_migrator.inspection.open_files import OpenResources
from sojourn_migrator.linux.process_info import link_target
from sojourn_migrator.messages.file_view import FileView
from sojourn_migrator.messages.files import Access
from sojourn_migrator.refusal import Refusal

REACH_SECONDS, _SYNC_SECONDS = 5.0, 20.0


async def reach_home(pod_folder: Path, view: FileView, *, sync: bool) -> None:
    """Wait until the home has answered the pod's client, and refuse the move if it does not."""
    try:
        request = control.ReachHome(sync)
        await control.call(pod_folder / control.CLIENT_SOCKET, request, _SYNC_SECONDS if sync else REACH_SECONDS)
    except SojournError:
        raise Refusal([silent_home(view)]) from None


async def follow_renames(pod_folder: Path, view: FileView, keeper_pid: int) -> None:
    """Look up the new paths of folders that were renamed on the home, so that /proc and CRIU show those paths."""
    try:
        for path in await control.call(pod_folder / control.CLIENT_SOCKET, control.FindRenamedFolders(), REACH_SECONDS):
            await asyncio.to_thread(os.path.lexists, b"/proc/%d/root%s" % (keeper_pid, path))
    except SojournError:
        raise Refusal([silent_home(view)]) from None


def direct_watches(paths: set[bytes], view: FileView, resources: OpenResources) -> tuple[bytes, ...]:
    """On the home, return one watched path for each mount. A file that the task itself writes does not count."""
    paths = paths - {file.path for file in resources.files if file.access is Access.WRITE}
    return tuple({innermost_folder(path, view.folders): path for path in sorted(paths, reverse=True)}.values())


def silent_home(view: FileView) -> Reason:
    problem = f"It uses files of its home {view.home.host}, which does not answer {view.host}."
    return Reason(ReasonCode.HOME_SILENT, f"{problem} It can move once {view.home.host} does.")


def has_served_files(host_pids: list[int], view: FileView) -> bool:
    """Return whether a process has a served file open or mapped, or works in a served folder. The home is not asked."""
    for pid in host_pids:
        with suppress(OSError):
            links = [f"fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")]
            if any(view.serves(link_target(pid, link)) for link in ("cwd", *links)):
                return True
            mapped = {line.partition(b" /")[2] for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines()}
            if any(view.serves(b"/" + path) for path in mapped):
                return True
    return False
