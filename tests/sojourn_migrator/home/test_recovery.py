"""After a power cut, the home's disk lacks the last changes. The client repeats them, or says what is lost."""

import os

import pytest

from sojourn.model.homes import Home
from sojourn_migrator.home import wire
from sojourn_migrator.home.client.nodes import FileNode, NodeTable
from sojourn_migrator.home.client.unsynced import DataChange, UnsyncedChanges
from sojourn_migrator.home.server.locks import LockTable
from sojourn_migrator.home.server.operations import Operations
from sojourn_migrator.home.server.places import status_of
from sojourn_migrator.messages.file_view import FileView

pytestmark = pytest.mark.root  # The client needs libfuse, which `make setup` installs.


class Crash:
    """A file `a` that is `on_disk` after the crash, and to which the task had made these changes."""

    def __init__(self, folder, on_disk, size, *changes):
        self.file, self._nodes, self.unsynced = folder / "a", NodeTable(), UnsyncedChanges()
        self.file.write_bytes(on_disk)
        self.root = FileNode(status_of(folder.stat()), None, bytes(folder))
        self.node = self._nodes.enter(self.root, b"a", status_of(self.file.stat()))
        self.node.status = wire.FileStatus(
            0, self.node.status.inode, 0o100600, size=size, changed_ns=self.node.stamp[2]
        )
        for number, (offset, data) in enumerate(changes, 1):
            self.unsynced.add_data(DataChange(number, self.node, offset, data))

    def recover(self):
        from sojourn_migrator.home.client.file_locks import LockOperations
        from sojourn_migrator.home.client.recovery import Recovery

        server = Operations("pod", FileView(Home("h1"), "h1", self.root.root_path), LockTable())
        steps, reply = Recovery("h1", self._nodes, LockOperations(self._nodes, {}), self.unsynced).run(), None
        try:
            while True:
                request = steps.throw(OSError(reply.errno, "")) if reply and reply.errno else steps.send(reply)
                reply = server.carry_out(wire.RequestFrame(1, 0, request))
        except StopIteration as end:
            return [reason.code for reason in end.value]
        finally:
            server.close()


def test_lost_writes_and_truncations_are_repeated_in_their_order(tmp_path):
    crash = Crash(tmp_path, b"old content", 6, (0, b"abcdef"), (2, None), (1, b"XYZ"), (3, b"end"))
    assert crash.recover() == []
    assert crash.file.read_bytes() == b"aXYend"


def test_a_file_in_which_old_data_may_show_through_a_hole_is_named(tmp_path):
    assert Crash(tmp_path, b"old content", 6, (0, None), (5, b"Y")).recover() == ["home-lost-file"]


def test_a_file_that_has_lost_nothing_is_not_touched(tmp_path):
    crash = Crash(tmp_path, b"abc", 3, (0, None), (0, b"abc"))
    os.utime(crash.file, ns=(1, 1))
    assert crash.recover() == []
    assert crash.file.stat().st_mtime_ns == 1


def test_a_file_that_somebody_has_changed_since_is_left_alone_and_named(tmp_path):
    crash = Crash(tmp_path, b"", 3, (0, b"abc"))
    while crash.file.stat().st_ctime_ns <= crash.node.status.changed_ns:
        crash.file.write_bytes(b"theirs")
    assert crash.recover() == ["home-lost-file"]
    assert crash.file.read_bytes() == b"theirs"


def test_a_lost_creation_is_named_unless_it_was_on_disk_before(tmp_path):
    crash = Crash(tmp_path, b"", 0)
    crash.unsynced.names[crash.root, b"a"] = 1, crash.node
    assert crash.recover() == []
    crash.file.unlink()
    assert crash.recover() == ["home-lost-file"]
    crash.unsynced.all_synced(1)
    assert crash.recover() == []
