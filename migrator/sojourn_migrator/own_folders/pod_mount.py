"""The keeper's part: mounts the image in the pod, notices if it has lost data, and keeps what an ended task left.

The working folder must be the pod's folder.
"""

import asyncio
import fcntl
import os
import shutil
import struct
from contextlib import ExitStack, suppress
from pathlib import Path

from sojourn.errors import SojournError, explain
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.tasks import PRIVATE_FOLDERS, TaskSpec
from sojourn.text import MIB
from sojourn_migrator.linux import detached_mounts, syscalls
from sojourn_migrator.linux.child_processes import ChildProcesses
from sojourn_migrator.messages import keeper
from sojourn_migrator.messages.own_folders import OwnImage
from sojourn_migrator.own_folders import image, quota
from sojourn_migrator.own_folders.loop_device import LoopDevice
from sojourn_migrator.refusal import display_path

# Copying more than this out of the image would delay the task's exit status.
_MAX_UNPACKED_BYTES, _MAX_UNPACKED_FILES = 64 * MIB, 2000
_CHECKPOINT_JOURNAL, _AND_DISCARD_IT = 0x4004662B, struct.pack("I", 1)


class OwnFolders:
    """The image of one pod. Its loop device is set up when the pod is built, which keeps that out of the freeze."""

    def __init__(self, spec: TaskSpec, described: OwnImage, limit_bytes: int) -> None:
        self._spec, self._limit_bytes, self._places = spec, limit_bytes, image.places(spec)
        self._device = LoopDevice(keeper.OWN_IMAGE, described.minor)
        self.keeps_device = self._device.minor == described.minor
        if described.needs_minor and not self.keeps_device:
            problem = "The task was walking its own folders, whose device number is in use on this host."
            raise SojournError(f"{problem} Choose another host, or try again once its old copy has ended.")
        self._root: int | None = None
        self.loss: Reason | None = None  # This is set once the image is known to have lost data.
        for place in self._places:
            _make_mount_point(place)
        if not described.arrives:
            self._mount(is_new=True)

    def mount_arrived(self) -> None:
        """Mount the image that the page stream has filled. A plain process brings none, and has an empty one by now."""
        try:
            if self._root is None:
                self._mount(is_new=False)
        except OSError as error:
            raise SojournError(f"The task's own folders cannot be mounted: {explain(error)}.") from None

    def _mount(self, *, is_new: bool) -> None:
        os.mkdir(keeper.OWN_MOUNT, 0o700)
        with syscalls.closing_fd(self._device.mount()) as mount:
            detached_mounts.attach(mount, keeper.OWN_MOUNT)
        # syncfs reports each failed write to every descriptor that was open at the time.
        self._root = os.open(keeper.OWN_MOUNT, os.O_RDONLY | os.O_DIRECTORY)
        for name in self._places.values() if is_new else ():
            os.mkdir(name, dir_fd=self._root)
            os.chmod(name, 0o1777, dir_fd=self._root)
        self._bind_places()
        if is_new:
            syscalls.sync_file_system(self._root)
        quota.share_room([quota.MountedImage(Path())], Path(), self._limit_bytes)

    def _bind_places(self) -> None:
        """Mount each folder of the image in its place, and then the task's bound folder on top again."""
        with ExitStack() as stack:
            bound = self._spec.bound_folder
            held = stack.enter_context(syscalls.closing_fd(os.open(bound, os.O_PATH))) if bound else None
            for place, name in self._places.items():
                if place != bound:
                    _make_mount_point(place)
                    with syscalls.closing_fd(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self._root)) as folder:
                        syscalls.mount(f"/proc/self/fd/{folder}", place, flags=syscalls.MS_BIND)
            if bound and bound not in self._places:
                _make_mount_point(bound)
                syscalls.mount(f"/proc/self/fd/{held}", bound, flags=syscalls.MS_BIND | syscalls.MS_REC)

    def check(self) -> Reason | None:
        """Write the task's files back to the image, and return the reason if any write has ever failed. This blocks."""
        try:
            if self._root is not None and not self.loss:
                syscalls.sync_file_system(self._root)
                if int((quota.settings_folder(keeper.OWN_MOUNT) / "errors_count").read_text()):
                    raise OSError("ext4 has reported an error")
        except OSError as error:
            problem = f"Its own folders have lost data, because its host's disk was full or failed ({explain(error)})."
            self.loss = Reason(ReasonCode.OWN_FILES_LOST, f"{problem} Free some room there, and run it again.")
        return self.loss

    async def close(self, children: ChildProcesses) -> tuple[str, ...]:
        """Return the folders in which the ended task has left files. If there are none, delete the image."""
        left = () if await asyncio.to_thread(self.check) else await asyncio.to_thread(self._folders_with_files)
        with suppress(OSError):
            if left and self._root is not None:  # The image may be kept for days, so its journal gives its room back.
                fcntl.ioctl(self._root, _CHECKPOINT_JOURNAL, _AND_DISCARD_IT)
        with suppress(OSError, SojournError):
            if left:
                await self._unpack(children, left)
            else:
                os.unlink(keeper.OWN_IMAGE)
        return tuple(map(os.fsdecode, left))

    def _folders_with_files(self) -> tuple[bytes, ...]:
        """Return the folders that hold anything but folders and sockets, which runtimes and servers leave behind."""

        def has_files(name: str) -> bool:
            folders = [f"{keeper.OWN_MOUNT}/{name}"]
            try:
                while folders:
                    with os.scandir(folders.pop()) as entries:
                        for entry in entries:
                            if entry.is_symlink() or entry.is_file():
                                return True
                            folders += [entry.path] if entry.is_dir() else []
            except OSError:  # The folders are nested too deep for a path, and files down there must not be deleted.
                return True
            return False

        return tuple(place for place, name in self._places.items() if has_files(name))

    async def _unpack(self, children: ChildProcesses, left: tuple[bytes, ...]) -> None:
        """Copy a small /tmp and /var/tmp out of the image, for the folder that the task's record names as `left_in`."""
        status, names = os.statvfs(keeper.OWN_MOUNT), [self._places[one] for one in left if one in PRIVATE_FOLDERS[:2]]
        is_small = image.used_bytes(keeper.OWN_MOUNT) <= _MAX_UNPACKED_BYTES
        if names and is_small and status.f_files - status.f_ffree <= _MAX_UNPACKED_FILES:
            os.mkdir(draft := f"{keeper.OWN_IMAGE_AREA}/draft", 0o700)
            paths = (f"/proc/{os.getpid()}/cwd/{path}" for path in (*(f"{keeper.OWN_MOUNT}/{n}" for n in names), draft))
            if await children.run(["cp", "--archive", "--sparse=always", "--", *paths]):
                shutil.rmtree(draft, ignore_errors=True)
            else:
                os.rename(draft, keeper.UNPACKED_FOLDERS)


def _make_mount_point(folder: bytes) -> None:
    """Create a folder as root. No process of the task exists yet, but the task may have left a link on the path."""
    if folder not in PRIVATE_FOLDERS and os.path.realpath(folder) != folder:
        raise SojournError(f"{display_path(folder)} cannot be mounted in the pod, because it leads through a link.")
    os.makedirs(folder, exist_ok=True)
