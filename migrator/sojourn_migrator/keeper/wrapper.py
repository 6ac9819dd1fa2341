"""Watches a site's wrapper until it executes the job's command, to tell the wrapper's failure from the command's."""

import asyncio
import ctypes
import os
import re
import struct

from sojourn.model.reasons import Reason, ReasonCode
from sojourn.system.libc import libc
from sojourn.system.procfs import read
from sojourn_migrator.linux import syscalls

_NONBLOCK_CLOEXEC, _MARK_MOUNT, _OPEN_EXEC = 0x3, 0x11, 0x1000
_EVENT = struct.Struct("16xii")  # a fanotify event: a descriptor of the executed file, and the PID
_NOT_FOUND = 127  # With this status, the wrapper's shell has already reported that the command was not found.
_NAMING_SIGNAL = 64  # as in shepherd.c
# A shell has these commands built in, so they can fail without any file being executed.
_BUILT_IN = (b"false", b"test", b"[", b"kill", b"printf")


class WrapperWatch:
    """Uses fanotify to find out whether a wrapper has executed the command.

    The command is recognised by its base name, since the wrapper may change PATH. In doubt, the wrapper is not blamed.
    """

    def __init__(self, wrapper: str, command: bytes, shepherd_pid: int) -> None:
        self._wrapper, self._command, self._shepherd_pid = wrapper, command, shepherd_pid
        self._fd: int = libc.fanotify_init(_NONBLOCK_CLOEXEC, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK)
        self._names: tuple[bytes, ...] = ()

    def mark_mounts(self) -> bool:
        """Watch for execs on every mount, and return whether all could be marked.

        The mounts are the pod's own, so no exec outside the pod is seen. Call this in a child, since a share may hang.
        """
        points = re.findall(r"^\S+ (\S+) (?!autofs|proc|sysfs|cgroup|devpts)", read("/proc/self/mounts"), re.MULTILINE)
        paths = (re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), point).encode() for point in points)
        return False not in [self.mark(path) for path in paths]

    def mark(self, path: bytes) -> bool:
        return not libc.fanotify_mark(self._fd, _MARK_MOUNT, ctypes.c_uint64(_OPEN_EXEC), syscalls.AT_FDCWD, path)

    def watch(self, real_path: bytes) -> None:
        self._names = tuple({os.path.basename(path) for path in (self._command, real_path)} - {b""})
        asyncio.get_running_loop().add_reader(self._fd, self._read)

    def stop(self, command_pid: int = 0) -> None:
        """Stop watching, and tell the shepherd the command's PID.

        The shepherd needs the PID to know whose exit status counts, if the wrapper exits before the command.
        """
        if self._names:
            asyncio.get_running_loop().remove_reader(self._fd)
        if self._fd >= 0:
            os.close(self._fd)
        if self._shepherd_pid:
            libc.sigqueue(self._shepherd_pid, _NAMING_SIGNAL, ctypes.c_long(command_pid))
        self._names, self._fd, self._shepherd_pid = (), -1, 0

    def failure_reasons(self, exit_code: int) -> tuple[Reason, ...]:
        """Return a reason if the wrapper failed before it executed the command."""
        self._read()
        if not (self._names and exit_code) or self._command in _BUILT_IN or exit_code == _NOT_FOUND:
            return ()
        problem = f"The wrapper {self._wrapper} failed with status {exit_code} before it ran the command."
        return (Reason(ReasonCode.WRAPPER, f"{problem} It is set as jobs.wrapper."),)

    def _read(self) -> None:
        while self._names:
            try:
                fd, pid = _EVENT.unpack(os.read(self._fd, _EVENT.size))
                name = os.path.basename(os.readlink(b"/proc/self/fd/%d" % fd))
                os.close(fd)
            except BlockingIOError:
                return
            except OSError:  # A share denies access to root, or there were too many events.
                self.stop()
            else:
                # Compare prefixes, as python3 may link to python3.12. Any exec by the wrapper's own process counts too.
                if name.startswith(self._names) or pid == self._shepherd_pid + 1:
                    self.stop(pid)
