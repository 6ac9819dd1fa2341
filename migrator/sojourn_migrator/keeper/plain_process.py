"""Dumps a plain process, from a keeper that has no pod. Unless the process moves, it is left as it was."""

import itertools
import os
import re
import select
import signal
import time
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from sojourn.errors import SojournError
from sojourn.system.procfs import read
from sojourn_migrator.inspection import sockets
from sojourn_migrator.inspection.isolation import HOST
from sojourn_migrator.keeper.dump import TaskDump
from sojourn_migrator.keeper.kept_task import KeptTask
from sojourn_migrator.linux import plain_process_cgroup, process_info, syscalls
from sojourn_migrator.linux.process_identity import ProcessIdentity
from sojourn_migrator.messages.keeper import FIRST_TASK_PID, MOVE_HOLD, PLAIN_PROCESSES_FILE, RuntimeState

# A process causes these signals itself, so its copy will get them too.
_SELF_INFLICTED = (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF, signal.SIGCHLD, signal.SIGTRAP)
_EXTERNAL_MASK = sum(1 << number - 1 for number in range(1, 32) if number not in _SELF_INFLICTED)


class PlainProcessHandle:
    """Refers to a plain process and to its host's mounts. Create it before the keeper leaves that mount namespace."""

    def __init__(self, process: ProcessIdentity) -> None:
        self.pid = process.pid
        self.mount_namespace_fd = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        self._pidfd = os.pidfd_open(process.pid)
        if not process_info.is_alive(process):
            raise SojournError(f"Process {process.pid} has ended.")

    def require_alive(self) -> None:
        """Raise an error if the process has ended, since its PID could then name another process."""
        if select.select([self._pidfd], [], [], 0)[0]:
            raise SojournError(f"Process {self.pid} has ended.")


class PlainProcessDump(TaskDump):
    """Carries out one dump of a plain process, which has no link, no shepherd and no cgroup of its own."""

    _isolation = HOST

    def __init__(self, task: KeptTask, connection: object, process: PlainProcessHandle) -> None:
        self._process = process
        self._members: list[ProcessIdentity] = []
        self._signals: list[int] = []
        super().__init__(task, connection)

    async def create_userfaultfds(self, pids: tuple[int, ...]) -> dict[int, int]:
        """Create no userfaultfd. The migrator finds the changed pages of a plain process by hashing."""
        return {}

    async def throttle(self, speed: float) -> None:
        """Do nothing, because a plain process is in no cgroup of the keeper's until it has been dumped."""

    async def _run_with_link_down(self, seconds: float) -> None:
        """Do nothing, because a plain process has no link."""

    def _prepare_criu(self) -> None:
        syscalls.setns(self._process.mount_namespace_fd, syscalls.CLONE_NEWNS)

    def _options(self) -> Any:
        self._process.require_alive()
        options = super()._options()
        options.shell_job = True  # The leader of the process's session stays behind.
        del options.irmap_scan_paths[:]
        return options

    async def _disconnect(self) -> bool:
        """Record the tree's processes and their pending signals, and close the connections that it will make again."""
        self._process.require_alive()
        pids = process_info.tree(self._process.pid)
        self._members = [member for member in map(process_info.identify, pids) if member]
        if any(member.cgroup != self._task.cgroup.parent.path for member in self._members):
            raise SojournError("One of its processes changed its cgroup during the move.")
        Path(PLAIN_PROCESSES_FILE).write_bytes(msgspec.json.encode(self._members))
        self._signals = self._pending_signals()
        sockets.hang_up(pids)
        return False

    def commit(self) -> None:
        """Commit the dump, unless somebody has signalled a process of the tree or changed its cgroup since the dump.

        Anybody can still reach a plain process while it is frozen, and its copy would miss what they did.
        """
        frozen_cgroup = self._task.cgroup.path
        if any(process_info.identify(one.pid) != replace(one, cgroup=frozen_cgroup) for one in self._members):
            raise SojournError("One of its processes was killed, or taken out of its cgroup, during the move.")
        if self._pending_signals() != self._signals:
            raise SojournError("It was sent a signal during the move, so it stays here to receive the signal.")
        super().commit()

    def _pending_signals(self) -> list[int]:
        statuses = "".join(read(f"/proc/{member.pid}/status") for member in self._members)
        return [int(mask, 16) & _EXTERNAL_MASK for mask in re.findall(r"^ShdPnd:\t(\w+)", statuses, re.MULTILINE)]

    def _freeze(self) -> None:
        plain_process_cgroup.move_into_cgroup(self._task.cgroup, process_info.tree(self._process.pid))
        super()._freeze()

    async def _resume(self) -> None:
        plain_process_cgroup.dissolve_cgroup(self._task.cgroup)
        self._task.holds.names.discard(MOVE_HOLD)

    def _runtime_state(self, has_connections: bool) -> RuntimeState:
        """Add what the destination needs to build a pod: a free PID for the shepherd, and the host's clocks."""
        pids = process_info.tree(self._process.pid)
        threads = {thread for pid in pids for thread in process_info.threads(pid)}
        taken = threads | {int(leader) for pid in pids for leader in process_info.stat_fields(pid)[2:4]}
        ticks = sum(int(field) for pid in pids for field in process_info.stat_fields(pid)[11:15])
        return replace(
            super()._runtime_state(has_connections),
            shepherd_pid=next(pid for pid in itertools.count(FIRST_TASK_PID) if pid not in taken),
            last_pid=max(threads),
            input_ended=True,
            cpu_seconds=ticks / os.sysconf("SC_CLK_TCK"),
            clocks_ns=(time.monotonic_ns(), time.clock_gettime_ns(time.CLOCK_BOOTTIME)),
        )
