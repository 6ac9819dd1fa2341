"""The copy of a real, mounted image equals that image, however its changes were found."""

import os
import random
from pathlib import Path

import pytest

from sojourn.system import loop_numbers
from sojourn.text import MIB
from sojourn_migrator.admin.own_folders_check import check_own_folders
from sojourn_migrator.criu import installation
from sojourn_migrator.linux import syscalls
from sojourn_migrator.messages.keeper import IMAGES, LAZY_PAGE_STORE, OWN_IMAGE, OWN_MOUNT
from sojourn_migrator.messages.own_folders import OwnImage
from sojourn_migrator.own_folders import image
from sojourn_migrator.own_folders.loop_device import LoopDevice
from sojourn_migrator.own_folders.sender import ImageSender
from sojourn_migrator.stream.unpacker import Unpacker

SIZE_BYTES = 128 * MIB


class Copying:
    def __init__(self, folder):
        self.source, self.target = folder / "source", folder / "target"
        for pod in (self.source, self.target):
            for area in (IMAGES, LAZY_PAGE_STORE):
                (pod / area).mkdir(parents=True)
            image.create(pod, OwnImage(SIZE_BYTES, arrives=pod is self.target))
        self.mount = LoopDevice(self.source / OWN_IMAGE).mount()
        (self.source / OWN_MOUNT).symlink_to(f"/proc/self/fd/{self.mount}")
        self.files, self.sender = self.source / OWN_MOUNT, ImageSender(self.source)
        self._unpacker = Unpacker(self.target, installation.chosen())

    def send(self, chunks):
        before = self._unpacker.bytes_received
        for chunk in chunks:
            self._unpacker.take(*chunk)
        return self._unpacker.bytes_received - before

    def finish(self):
        """Return the bytes of the last round, once the copy is found to have the same files."""
        self.sender.write_back()
        sent = self.send(self.sender.last_round(audit=False))
        self._unpacker.finish()
        with syscalls.closing_fd(LoopDevice(self.target / OWN_IMAGE).mount()) as copy:
            assert contents(Path(f"/proc/self/fd/{copy}")) == contents(self.files)
        return sent


def contents(folder):
    return {path.name: (path.stat().st_ino, path.read_bytes()) for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def copying(tmp_path):
    yield (copying := Copying(tmp_path))
    copying.sender.close()
    os.close(copying.mount)
    loop_numbers.remove_unused()


@pytest.mark.parametrize("mib", [1, 16], ids=["by hashes", "by the trace"])
def test_the_last_round_has_only_what_has_changed(copying, mib):
    for name, size in (("kept", mib * MIB), ("deleted", MIB)):
        (copying.files / name).write_bytes(random.randbytes(size))
    assert copying.send(copying.sender.round()) > mib * MIB
    assert (copying.sender.hashed_bytes == 0) == (mib == 16)
    (copying.files / "deleted").unlink()
    with (copying.files / "kept").open("r+b") as file:
        os.pwrite(file.fileno(), b"changed", 100_000)
        os.pwrite(file.fileno(), bytes(200_000), 300_000)
    assert copying.finish() < MIB // 2


def test_writes_that_the_trace_had_no_room_for_are_found(copying):
    (path := copying.files / "file").write_bytes(random.randbytes(64 * MIB))
    copying.send(copying.sender.round())
    with path.open("r+b", buffering=0) as file:
        for offset in [0] * 8000 * os.cpu_count() + [32 * MIB]:
            os.pwrite(file.fileno(), random.randbytes(8), offset)
            os.fdatasync(file.fileno())
    copying.finish()


def test_an_image_is_never_on_two_devices(copying):
    with pytest.raises(BlockingIOError):
        LoopDevice(copying.source / OWN_IMAGE)


def test_doctor_finds_that_this_machine_has_what_it_needs():
    assert "can have their own folders" in check_own_folders()
