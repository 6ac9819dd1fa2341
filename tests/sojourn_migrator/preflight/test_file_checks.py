"""What CRIU has opened for a restored copy is held to what its user may open. A real process stands in for the copy."""

import asyncio
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from sojourn.model.record import User
from sojourn.model.tasks import TaskSpec
from sojourn_migrator.inspection import open_files
from sojourn_migrator.inspection.user_helper import UserHelper
from sojourn_migrator.messages.files import Sharing
from sojourn_migrator.messages.migration import CompareFiles, RequiredFile
from sojourn_migrator.messages.user_helper import StatFiles
from sojourn_migrator.preflight.file_checks import DestinationFiles

NOBODY = User(65534, 65534, (), "nobody")
SPEC = TaskSpec("k3f9.0", None, NOBODY, ("spin",), "10.201.0.2/16", 0.0)
# After the check it opens something more as root, as CRIU would through a path that was swapped.
PROGRAM = """
import ctypes, os, socket, stat, sys
libc, readable = ctypes.CDLL(None), open("readable")
def share(mode, protection):
    with open("readable", mode) as file:
        libc.mmap(None, ctypes.c_size_t(1), protection, 1, file.fileno(), ctypes.c_long(0))
os.chdir("/"), print(flush=True), sys.stdin.readline(), os.chdir(sys.argv[1])
{}
os.chdir("/"), print(flush=True), sys.stdin.read()
"""
GAINS = {
    "a closed file": ("held = open('closed')", "file-differs"),
    "writing": ("held = open('readable', 'a')", "file-differs"),
    "a writable mapping among others": ("share('r', 1), share('r+', 3), share('r', 1)", "file-differs"),
    "a closed file that is replaced at once": ("held = open('closed'); os.unlink('closed')", "file-differs"),
    "a descriptor in a socket": (
        "a, b = socket.socketpair(); held = open('closed'); socket.send_fds(a, [b'x'], [held.fileno()]); held.close()",
        "connection-busy",
    ),
    "a deleted device": (
        "os.mknod('null', stat.S_IFCHR, os.makedev(1, 3)); held = os.open('null', os.O_PATH); os.unlink('null')",
        "device",
    ),
    "the pod's names": ("held = open('/etc/hosts')", "connection-busy"),
    "a setting of the kernel's": ("held = os.open('/proc/sys/kernel/hostname', os.O_WRONLY)", "file-closed"),
}


@pytest.fixture
def folder():
    """Not in /tmp, which would be the pod's own."""
    folder = Path(tempfile.mkdtemp(dir="/var/lib"))
    folder.chmod(0o755)
    for name, mode in (("readable", 0o644), ("closed", 0o600)):
        (folder / name).write_text("root's")
        (folder / name).chmod(mode)
    yield folder
    shutil.rmtree(folder)


async def verdict(folder, statement):
    command = ["/usr/bin/python3", "-I", "-c", PROGRAM.format(statement), folder]
    with subprocess.Popen(
        command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as copy:
        assert copy.stdout.readline() == b"\n"
        deputy = UserHelper(NOBODY, "h2")
        files = DestinationFiles(deputy, "h2", NOBODY.name)
        await deputy.start()
        uses = tuple(open_files.take([copy.pid], SPEC).uses)
        looks = await deputy.call(StatFiles(uses))
        needs = tuple(RequiredFile(use, look, Sharing.SHARED) for use, look in zip(uses, looks, strict=True))
        assert (await files.compare(CompareFiles("0" * 12, needs, frozen=True))).reasons == ()
        deputy.close()
        os.write(copy.stdin.fileno(), b"\n")
        assert copy.stdout.readline() == b"\n"
        restored = open_files.take([copy.pid], SPEC)
        return {reason.code for reason in await files.verify(restored, frozenset(restored.kernel_uses), b"")}


def test_a_copy_with_what_was_checked_passes(folder):
    assert asyncio.run(verdict(folder, "share('r', 1); held = os.memfd_create('own'), open('/proc/cpuinfo')")) == set()


@pytest.mark.parametrize("gain", GAINS)
def test_a_copy_that_has_gained_something_is_refused(folder, gain):
    statement, code = GAINS[gain]
    assert code in asyncio.run(verdict(folder, statement))
