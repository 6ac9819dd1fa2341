"""Refuses a task that keeps keys in the keyring of a thread, a process or its session. A copy would be without them.

The keyrings of a user belong to the host, as its system folders do.
"""

import array
import re

from sojourn.system.procfs import read
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.remote_syscalls import Syscall, Tracer
from sojourn_migrator.supplements.attributes import probing
from sojourn_migrator.supplements.base import UNCARRIED, Processes, Stopped, Supplement

_GET_ID, _READ = 0, 11
_OF_THREAD, _OF_PROCESS, _OF_SESSION = -1, -2, -3
_MOST_LINKS = 256
_KEY = re.compile(r"^(\w+) ...Q\S+ +\d+ +\S+ \w+ +(\d+) +-?\d+ (\S+) +(.*)", re.MULTILINE)  # those that a quota counts
# What the kernel, a login and systemd put there by themselves.
_USUAL = re.compile(r"keyring (_ses:|_uid\.|_uid_ses\.|_persistent\.|\.)|user invocation_id:")


class Keyrings(Supplement[None]):
    name = "keyrings"

    def look(self, task: Processes) -> None:
        if keys := _keys(task):
            probing.visit(task.threads, lambda tracer, pid, thread: _examine(task, keys, tracer, pid, thread))

    async def save(self, task: Stopped) -> None:
        if keys := _keys(task):
            for thread, pid in task.injectable_threads.items():
                await _examine(task, keys, task.tracer, pid, thread)


def _keys(task: Processes) -> set[int]:
    """Return the keys of the task's users, which any of their processes may hold. Most users have none."""
    found = set()
    for uid in {fields["Uid"].split()[3] for fields in task.statuses.values()}:
        with syscalls.with_fsuid(int(uid)):  # the list has what its reader may view
            listed = _KEY.findall(read("/proc/keys"))
        for key, owner, kind, name in listed:
            if owner == uid and not _USUAL.match(f"{kind} {name}"):
                found.add(int(key, 16))
    return found


async def _examine(task: Processes, keys: set[int], tracer: Tracer, pid: int, thread: int) -> None:
    links = bytearray(4 * _MOST_LINKS)
    asked = [Syscall(pid, thread, "keyctl", (_GET_ID, ring, 0)) for ring in (_OF_THREAD, _OF_PROCESS, _OF_SESSION)]
    *rings, size = await tracer.calls([*asked, Syscall(pid, thread, "keyctl", (_READ, _OF_SESSION, links, len(links)))])
    if max(rings[:2]) > 0 or size > len(links) or keys & {rings[2], *array.array("i", links)}:
        problem = "holds keys in a kernel keyring, which cannot be saved."
        raise task.refusal(UNCARRIED, pid, f"{problem} The task can move once it has none.")
