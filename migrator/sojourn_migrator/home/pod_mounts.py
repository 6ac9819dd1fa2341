"""Builds the root of a pod whose files are served, and starts the pod's clients. The keeper calls this."""

import logging
import os
import stat
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from sojourn.errors import SojournError
from sojourn.model.tasks import within
from sojourn.system.libc import checked, libc
from sojourn.system.served_mounts import FILE_SYSTEM
from sojourn_migrator.home import control
from sojourn_migrator.linux import detached_mounts, mount_table, syscalls
from sojourn_migrator.messages.file_view import SYSTEM_FOLDERS, FileView, PathKind
from sojourn_migrator.refusal import display_path

_NEW_ROOT = b"root"  # in the pod's folder
_DETACH, _REMOUNT_READ_ONLY = 2, 0x20 | 0x1
_OPEN_TO_ALL = "rootmode=40000 user_id=0 group_id=0 allow_other"
_NO_SUID_OR_DEV = detached_mounts.NO_SUID | detached_mounts.NO_DEV
_READ_AHEAD_KIB = 1024


class ServedFolders:
    """The FUSE mounts of one pod. They exist from the start, but are attached to the pod's folders in two steps."""

    def __init__(self, view: FileView, uid: int) -> None:
        """Create the mounts and fork the clients. The caller must be PID 1 of the pod, and have no threads."""
        self._view, self._mounts = view, dict[bytes, int]()
        self.client_pids = [self._start_client(server, uid) for server in view.servers]

    def _start_client(self, server: str, uid: int) -> int:
        # The import loads libfuse, which a host needs only for served files.
        from sojourn_migrator.home.client.process import HomeClient

        view = self._view
        with ExitStack() as stack:
            devices = {}
            for path in (path for path in view.folders if view.server_of(path) == server):
                # Only the client may keep this descriptor. Its end then ends every wait for a reply.
                devices[path] = fd = stack.enter_context(syscalls.closing_fd(os.open("/dev/fuse", os.O_RDWR)))
                # The server decides what the user may do. No other user can enter the pod's mount namespace.
                options = f"source={server} subtype={FILE_SYSTEM} fd={fd} {_OPEN_TO_ALL}".split()
                self._mounts[path] = detached_mounts.create("fuse", options, _NO_SUID_OR_DEV)
            listener = stack.enter_context(control.listen(control.client_socket(view, server)))
            fds = {*devices.values(), listener.fileno()}
            return _fork(lambda: HomeClient(view, server, uid, devices, listener).run(), fds)

    def replace_root(self) -> None:
        """Change to a root that has the home's folders, and of this host's only the system folders and the shares.

        The working folder must be the pod's folder, and is that again afterwards.
        """
        view, folder = self._view, os.getcwdb()
        sources = {path: fd for path, fd in self._mounts.items() if path != view.bound_folder}
        for path, kind in view.folders.items():
            if view.serves(path):
                continue
            if kind is PathKind.SHARED or (path in (*SYSTEM_FOLDERS, *view.home.local) and _is_folder(path)):
                sources[path] = detached_mounts.clone(path, recursive=kind is not PathKind.SHARED)
            elif path in view.home.local and not os.path.islink(path):  # This host lacks it, so it is empty.
                sources[path] = detached_mounts.create("tmpfs", (), detached_mounts.READ_ONLY)
        # On a mount of its own, the keeper's writing does not look like the task's writing in a system folder.
        sources[folder] = detached_mounts.clone(folder, recursive=True)
        files = [entry.path for entry in os.scandir(b"/") if entry.is_file(follow_symlinks=False)]
        sources |= {path: detached_mounts.clone(path, recursive=False) for path in files if path not in sources}
        links = {entry.path: entry.target for entry in view.home.paths if entry.target}
        links |= {path: os.readlink(path) for path in (*SYSTEM_FOLDERS, *view.home.local) if os.path.islink(path)}

        os.mkdir(_NEW_ROOT)
        syscalls.mount("root", _NEW_ROOT, "tmpfs", syscalls.MS_NOSUID | syscalls.MS_NODEV, "mode=755,size=4k")
        os.chdir(_NEW_ROOT)
        for path in files:
            Path(os.fsdecode(path[1:])).touch()
        for path in sorted({*sources, b"/tmp", *view.home.scratch}):
            if path in sources:
                self._attach(sources[path], os.getcwdb(), path)
            else:
                os.makedirs(path[1:], exist_ok=True)
        for path, target in links.items():
            if path.count(b"/") == 1 and not os.path.lexists(path[1:]):
                os.symlink(target, path[1:])
        syscalls.mount("", ".", flags=_REMOUNT_READ_ONLY | syscalls.MS_BIND)
        checked(libc.pivot_root(b".", b"."), "pivot_root")
        checked(libc.umount2(b".", _DETACH), "umount")
        os.chdir(folder)
        self._protect_unshared_shares(folder)

    def _protect_unshared_shares(self, pod_folder: bytes) -> None:
        """Make this host's network mounts in system folders read-only. No change to one could be noticed."""
        for path, mount in mount_table.read().items():
            is_remote = mount.holds_data and not mount_table.is_local(mount.file_system)
            if is_remote and self._view.kind(path) is PathKind.SYSTEM and not within(path, (pod_folder,)):
                with suppress(OSError):  # Another mount hides this one.
                    detached_mounts.change(path, on=detached_mounts.READ_ONLY)

    def mount_bound_folder(self) -> None:
        """Mount the home's working folder inside the task's own folders, once those are mounted."""
        if (path := self._view.bound_folder) and path in self._mounts:
            self._attach(self._mounts.pop(path), b"", path)

    def _attach(self, mount_fd: int, root: bytes, path: bytes) -> None:
        with syscalls.closing_fd(mount_fd), syscalls.closing_fd(self._mount_point(root, path)) as target:
            detached_mounts.attach_at(mount_fd, target)
            if path in self._view.folders and self._view.serves(path):
                _raise_read_ahead(os.fstat(mount_fd).st_dev)

    def _mount_point(self, root: bytes, path: bytes) -> int:
        """Open a mount point, and follow no link on the way: a user may have chosen the path."""
        view, fd, walked = self._view, os.open(root or b"/", os.O_PATH), b""
        if os.path.normpath(path) != path:
            raise SojournError("The working folder's path is not its real one.")
        for name in path.split(b"/")[1:]:
            with syscalls.closing_fd(fd) as parent:
                may_create = view.kind(walked) is not PathKind.SYSTEM or not walked or path != view.home.in_use[0]
                walked += b"/" + name
                try:
                    fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
                except FileNotFoundError:
                    if not may_create:
                        raise SojournError(f"The working folder {display_path(path)} does not exist.") from None
                    os.mkdir(name, dir_fd=parent)
                    fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
            if syscalls.file_type(f"/proc/self/fd/{fd}") == stat.S_IFLNK:
                raise SojournError(f"{display_path(walked)} is a symbolic link here, and a folder on the task's home.")
        return fd


def _is_folder(path: bytes) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _raise_read_ahead(device: int) -> None:
    """Let the kernel read further ahead than its 128 KiB, which do not keep a gigabit link busy."""
    with suppress(OSError):
        Path(f"/sys/class/bdi/{os.major(device)}:{os.minor(device)}/read_ahead_kb").write_text(str(_READ_AHEAD_KIB))


def _fork(work: Callable[[], None], fds: set[int]) -> int:
    if pid := os.fork():
        return pid
    try:
        os.dup2(2, 1)  # The migrator reads the keeper's standard output to its end.
        syscalls.close_all_but({0, 1, 2, *fds})
        Path("/proc/self/comm").write_text("sojourn-files")
        with suppress(OSError):  # The task cannot go on without its client, so the OOM killer gains nothing here.
            Path("/proc/self/oom_score_adj").write_text("-1000")
        work()
    except BaseException:
        logging.getLogger(__name__).exception("The client of home files met a bug.")
    finally:
        os._exit(1)
