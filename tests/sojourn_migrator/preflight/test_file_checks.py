"""A restored copy may have open only the files that its user could open. A real process stands in for the copy."""

import asyncio
import errno
import os
import shutil
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from sojourn.model.record import User
from sojourn.model.tasks import TaskSpec
from sojourn_migrator.inspection import open_files
from sojourn_migrator.inspection.isolation import POD
from sojourn_migrator.inspection.user_helper import UserHelper
from sojourn_migrator.messages.files import Access, FileInfo, OpenFile, Sharing
from sojourn_migrator.messages.migration import CompareFiles, RequiredFile
from sojourn_migrator.messages.user_helper import StatFiles
from sojourn_migrator.preflight.file_checks import DestinationFiles

NOBODY = User(65534, 65534, (), "nobody")
SPEC = TaskSpec("k3f9.0", None, NOBODY, ("spin",), "10.201.0.2/16", 0.0)
# After the check, this program opens another file as root, as CRIU would if a path had been swapped.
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
EXTRA_FILES = {
    "a file that the user cannot read": ("held = open('closed')", "file-differs"),
    "write access": ("held = open('readable', 'a')", "file-differs"),
    "a writable mapping among others": ("share('r', 1), share('r+', 3), share('r', 1)", "file-differs"),
    "an unreadable file that is deleted at once": ("held = open('closed'); os.unlink('closed')", "file-differs"),
    "a descriptor in a socket": (
        "a, b = socket.socketpair(); held = open('closed'); socket.send_fds(a, [b'x'], [held.fileno()]); held.close()",
        "connection-busy",
    ),
    "a deleted device": (
        "os.mknod('null', stat.S_IFCHR, os.makedev(1, 3)); held = os.open('null', os.O_PATH); os.unlink('null')",
        "device",
    ),
    "the pod's hosts file": ("held = open('/etc/hosts')", "connection-busy"),
    "a sysctl": ("held = os.open('/proc/sys/kernel/hostname', os.O_WRONLY)", "file-closed"),
}


@pytest.fixture
def folder():
    """Make a folder with two of root's files. It is not in /tmp, because a pod has a /tmp of its own."""
    folder = Path(tempfile.mkdtemp(dir="/var/lib"))
    folder.chmod(0o755)
    for name, mode in (("readable", 0o644), ("closed", 0o600)):
        (folder / name).write_text("root's")
        (folder / name).chmod(mode)
    yield folder
    shutil.rmtree(folder)


async def refusal_codes(folder, statement):
    """Check a process's files, have it run `statement`, and return the reason codes from verifying it afterwards."""
    command = ["/usr/bin/python3", "-I", "-c", PROGRAM.format(statement), folder]
    with subprocess.Popen(
        command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as copy:
        assert copy.stdout.readline() == b"\n"
        helper = UserHelper(NOBODY, "h2")
        files = DestinationFiles(helper, "h2", SPEC, None)
        await helper.start()
        opened = tuple(open_files.inspect([copy.pid], SPEC, POD).files)
        infos = await helper.call(StatFiles(opened))
        required = tuple(RequiredFile(file, info, Sharing.SHARED) for file, info in zip(opened, infos, strict=True))
        assert (await files.compare(CompareFiles("0" * 12, required, frozen=True))).reasons == ()
        helper.close()
        os.write(copy.stdin.fileno(), b"\n")
        assert copy.stdout.readline() == b"\n"
        restored = open_files.inspect([copy.pid], SPEC, POD, is_copy=True)
        return {reason.code for reason in await files.verify(restored, frozenset(restored.kernel_files), b"")}


def test_a_copy_with_only_the_checked_files_passes(folder):
    assert (
        asyncio.run(refusal_codes(folder, "share('r', 1); held = os.memfd_create('own'), open('/proc/cpuinfo')"))
        == set()
    )


@pytest.mark.parametrize("extra", EXTRA_FILES)
def test_a_copy_with_an_unchecked_file_is_refused(folder, extra):
    statement, code = EXTRA_FILES[extra]
    assert code in asyncio.run(refusal_codes(folder, statement))


def test_a_missing_file_is_copied_whatever_the_words_of_its_error(folder):
    class GermanHelper(UserHelper):
        async def call(self, request):
            reply = await super().call(request)
            if isinstance(request, StatFiles):
                assert [info.errno for info in reply] == [errno.ENOENT]
                return [replace(info, error="Datei oder Verzeichnis nicht gefunden") for info in reply]
            return reply

    async def compare(path):
        required = RequiredFile(OpenFile(path, Access.READ), FileInfo(mode=0o100644), Sharing.UNTESTED)
        with closing(GermanHelper(NOBODY, "h2")) as helper:
            await helper.start()
            return await DestinationFiles(helper, "h2", SPEC, None).compare(CompareFiles("0" * 12, (required,), False))

    comparison = asyncio.run(compare(path := os.fsencode(folder / "missing")))
    assert (comparison.reasons, comparison.to_copy) == ((), {path})
