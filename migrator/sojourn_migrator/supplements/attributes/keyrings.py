"""Refuses a task that has keys in a thread, process or session keyring, because a copy would lack those keys.

A user's keyrings are not checked. They belong to the host, as its system folders do.
"""

import array
import re

from sojourn.system.procfs import read
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.remote_syscalls import Tracer
from sojourn_migrator.supplements.attributes import live_probe
from sojourn_migrator.supplements.base import KERNEL_STATE, StoppedTask, Supplement, TaskProcesses

_GET_ID, _READ = 0, 11
_THREAD_RING, _PROCESS_RING, _SESSION_RING = -1, -2, -3
_MAX_LINKS = 256
# This matches the lines of /proc/keys for keys that count against a quota.
_KEY = re.compile(r"^(\w+) ...Q\S+ +\d+ +\S+ \w+ +(\d+) +-?\d+ (\S+) +(.*)", re.MULTILINE)
# These are the keys that the kernel, a login and systemd create by themselves.
_USUAL = re.compile(r"keyring (_ses:|_uid\.|_uid_ses\.|_persistent\.|\.)|user invocation_id:")


class KeyringCheck(Supplement[None]):
    """Checks that no thread holds a key, and saves no state."""

    name = "keyrings"

    def inspect(self, task: TaskProcesses) -> None:
        if keys := _keys(task):
            live_probe.run(task.threads, lambda tracer, pid, thread: _check_thread(task, keys, tracer, pid, thread))

    async def save(self, task: StoppedTask) -> None:
        if keys := _keys(task):
            for thread, pid in task.injectable_threads.items():
                await _check_thread(task, keys, task.tracer, pid, thread)


def _keys(task: TaskProcesses) -> set[int]:
    """Return the keys of the task's users, which any of their processes may hold. Most users have none."""
    keys = set()
    for uid in {fields["Uid"].split()[3] for fields in task.statuses.values()}:
        with syscalls.with_fsuid(int(uid)):  # /proc/keys lists the keys that its reader may view.
            listed = _KEY.findall(read("/proc/keys"))
        for key, owner, kind, name in listed:
            if owner == uid and not _USUAL.match(f"{kind} {name}"):
                keys.add(int(key, 16))
    return keys


async def _check_thread(task: TaskProcesses, keys: set[int], tracer: Tracer, pid: int, thread: int) -> None:
    """Refuse the task if the thread has a thread or process keyring, or has one of `keys` in its session keyring."""
    links = bytearray(4 * _MAX_LINKS)
    calls = [task.syscall(thread, "keyctl", _GET_ID, ring, 0) for ring in (_THREAD_RING, _PROCESS_RING, _SESSION_RING)]
    *rings, size = await tracer.calls([*calls, task.syscall(thread, "keyctl", _READ, _SESSION_RING, links, len(links))])
    if max(rings[:2]) > 0 or size > len(links) or keys & {rings[2], *array.array("i", links)}:
        problem = "holds keys in a kernel keyring, which cannot be saved."
        raise task.refusal(KERNEL_STATE, pid, f"{problem} The task can move once it has none.")
