"""A folder that a job changes through real logging servers, without a kernel or a network between them."""

import os
import stat

from sojourn.model.homes import Home
from sojourn.model.undo import ChangedFiles, UndoSpec
from sojourn_migrator.home import wire
from sojourn_migrator.home.server.locks import LockTable
from sojourn_migrator.home.server.logged_operations import LoggedOperations
from sojourn_migrator.messages.file_view import FileView
from sojourn_migrator.undo.job_log import JobLog
from sojourn_migrator.undo.put_back import put_back


def snapshot(top):
    """Return all that a program can see of a tree, apart from the times of folders and the counts of links."""
    found, first_names = {}, {}
    for path in sorted(top.rglob("*")):
        status, name = path.lstat(), str(path.relative_to(top))
        if stat.S_ISDIR(status.st_mode):
            found[name] = status.st_mode, {key: os.getxattr(path, key) for key in os.listxattr(path)}
        elif stat.S_ISLNK(status.st_mode):
            found[name] = os.readlink(path)
        else:
            attributes = {key: os.getxattr(path, key) for key in os.listxattr(path)}
            same_as = first_names.setdefault(status.st_ino, name)
            found[name] = status.st_mode, status.st_mtime_ns, status.st_ino, same_as, attributes, path.read_bytes()
    return found


class LoggedTree:
    def __init__(self, folder, limit_bytes=1 << 30):
        self.top, self._home, self._limit_bytes = folder / "work", folder, limit_bytes
        self.top.mkdir()
        self.marks, self.folder, self.problems, self._servers = (0, 0), None, [], []

    def server(self):
        log = JobLog(UndoSpec("job", self._limit_bytes), bytes(self._home), self._register)
        self._servers.append(server := Server(self, log))
        return server

    def close(self):
        while self._servers:
            (server := self._servers.pop()).close()
            server.log.close()

    def _register(self, folder, problem):
        self.problems += filter(None, [problem])
        self.folder = self.folder or folder
        return self.folder

    def put_back(self, mark=0, choice=ChangedFiles.HOLD, check_only=False):
        return put_back(self.folder, mark, choice, check_only=check_only)


class Server:
    """Each method returns the error number of its request. A name is relative to the tree."""

    def __init__(self, tree, log):
        self._tree, self.log, self._numbers = tree, log, iter(range(1, 1 << 30))
        self._operations = LoggedOperations("pod", FileView(Home("h1"), "h1", bytes(tree.top)), LockTable(), log)

    def ask(self, request):
        return self._operations.carry_out(wire.RequestFrame(next(self._numbers), 0, request, False, self._tree.marks))

    def place(self, name):
        folder, name = os.path.split(bytes(self._tree.top / name))
        return wire.FilePlace(next(self._numbers), folder, 0, name)

    def write(self, name, data, offset=None, flags=0):
        """Without an offset, the data is appended."""
        opening = wire.OpenHandle(self.place(name), 1, os.O_RDWR | os.O_CREAT | flags, mode=0o644)
        failure = self.ask(opening).errno or self.ask(wire.WriteData(1, offset or 0, data, offset is None)).errno
        self.ask(wire.CloseHandle(1))
        return failure

    def punch(self, name, offset, length):
        opening = wire.OpenHandle(self.place(name), 1, os.O_RDWR)
        return self.ask(opening).errno or self.ask(wire.AllocateSpace(1, 3, offset, length)).errno

    def set(self, name, **status):
        return self.ask(wire.SetStatus(self.place(name), **status)).errno

    def label(self, name, value):
        return self.ask(wire.SetAttribute(self.place(name), b"user.label", value)).errno

    def mkdir(self, name):
        return self.ask(wire.MakeEntry(self.place(name), stat.S_IFDIR | 0o755)).errno

    def symlink(self, name, target):
        return self.ask(wire.MakeEntry(self.place(name), stat.S_IFLNK, target=target)).errno

    def link(self, name, new):
        return self.ask(wire.LinkEntry(self.place(name), self.place(new))).errno

    def remove(self, name, is_folder=False):
        return self.ask(wire.RemoveEntry(self.place(name), is_folder)).errno

    def rename(self, name, new, flags=0):
        return self.ask(wire.RenameEntry(self.place(name), self.place(new), flags)).errno

    def close(self):
        self._operations.close()
