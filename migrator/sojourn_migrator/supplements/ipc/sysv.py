"""Carries what CRIU leaves out of SysV IPC: SEM_UNDO, each object's creator and last users, limits and flags."""

import errno
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from msgspec import field

from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.record import Record
from sojourn.system.libc import X86_64, checked, libc, syscall
from sojourn.system.procfs import read
from sojourn_migrator.linux import process_info, remote_syscalls, syscalls
from sojourn_migrator.refusal import Refusal
from sojourn_migrator.supplements.base import StoppedTask, Supplement, TaskProcesses
from sojourn_migrator.supplements.ipc import as_pid, namespace, recreate, sem_undo, sysv_objects
from sojourn_migrator.supplements.ipc.sem_undo import Semaphore, UndoAdjustment
from sojourn_migrator.supplements.ipc.sysv_objects import IpcObject, MessageQueue, SemaphoreSet, ShmSegment

MAX_USERS = 1024  # distinct PIDs that the objects record; each costs a fork during the freeze
MAX_PAIRS = 250_000  # pairs of a semaphore and a process that may have an adjustment for it
MAX_ADJUSTMENTS = 2048
_CODE = ReasonCode.SYSV_IPC
_SHM_LOCK = 11
_SHM_DEST, _SHM_LOCKED = 0o1000, 0o2000  # flags in a segment's mode
_NEXT_IDS = ("sem_next_id", "msg_next_id", "shm_next_id")
_ATTACHED = re.compile(r"^(\w+)-(\w+) \S+ (\w+) \S+ (\d+) +/SYSV\w{8} \(deleted\)$", re.MULTILINE)


class SavedSemaphores(Record, frozen=True):
    """Records a semaphore set, with the value and the last user's PID of each semaphore."""

    info: SemaphoreSet = field(name="about")
    values: list[int]
    last_users: list[int]

    def semaphores(self) -> list[Semaphore]:
        return [Semaphore(self.info.id, number, value) for number, value in enumerate(self.values)]


class SysVState(Record, frozen=True):
    """Records all SysV objects of the task's IPC namespace."""

    sets: list[SavedSemaphores]
    queues: list[tuple[MessageQueue, int]]  # each with its limit in bytes
    segments: list[ShmSegment]
    next_ids: dict[str, int]  # the next ids that root has chosen, by the name of their sysctl
    undo: list[UndoAdjustment]


class SysV(Supplement[SysVState]):
    """Completes the SysV objects that CRIU restores, and refuses a plain process that uses its host's objects."""

    name = "sysv-ipc"

    def inspect(self, task: TaskProcesses) -> str | None:
        return "it has SysV IPC objects" if _examine(task)[0] and task.isolation.has_own_ipc else None

    async def save(self, task: StoppedTask) -> SysVState | None:
        state, holders = _examine(task)
        if state is None:
            return None
        for pid in holders:
            if not await task.tracer.can_call(pid):
                raise _unreadable(task, pid)
        found = await sem_undo.find(task, holders, [group.semaphores() for group in state.sets if group.info.operated])
        if not task.isolation.has_own_ipc:
            for pid, _ in found:
                raise _uses_host_object(task, pid, "semaphore")
            return None
        if len(found) > MAX_ADJUSTMENTS:
            raise _over_limit(f"Its processes hold over {MAX_ADJUSTMENTS} SysV semaphores with SEM_UNDO.")
        state.undo.extend(await sem_undo.measure(task, found))
        return state

    async def roll_back(self, task: StoppedTask, saved: SysVState) -> None:
        """Restore each segment's last user, which changed when CRIU attached the segment to read it."""
        await _restore_segment_users(task, saved.segments)

    async def after_namespaces(self, task: StoppedTask, saved: SysVState) -> None:
        with namespace.entered(task.pids[0]):
            messages = {queue: recreate.take_messages(queue) for queue, _ in saved.queues}
        received = [queue for queue in messages if queue.last_receiver]
        await as_pid.run(task, _creations(saved))
        await as_pid.run(task, [(queue.last_sender, partial(recreate.send_empty, queue)) for queue in received])
        await as_pid.run(task, [(queue.last_receiver, partial(recreate.take_messages, queue)) for queue in received])
        await as_pid.run(task, _last_uses(saved, messages))

    async def restore(self, task: StoppedTask, saved: SysVState) -> None:
        await sem_undo.restore(task, saved.undo)
        users = {group.info.id: group.last_users for group in saved.sets}
        last = {adjustment.semaphore: adjustment for adjustment in saved.undo}
        for (set_id, number, value), adjustment in last.items():
            if (pid := users[set_id][number]) == adjustment.pid:
                continue
            if pid in task.pids:
                unchanged = sysv_objects.semop_args([(number, -value, 0), (number, value, 0)])
                await task.tracer.call(pid, "semop", set_id, *unchanged)
            else:
                await as_pid.run(task, [(pid, partial(recreate.touch_semaphore, set_id, number, value))])
        await _restore_segment_users(task, saved.segments)
        with namespace.entered(task.pids[0]):
            for queue, limit_bytes in saved.queues:
                recreate.set_limit(queue, limit_bytes)
            for segment in saved.segments:
                if segment.mode & _SHM_LOCKED:
                    checked(libc.shmctl(segment.id, _SHM_LOCK, None), "SHM_LOCK")
                if segment.mode & _SHM_DEST:  # This must wait until the task has attached the segment again.
                    recreate.remove(segment)
            for name, number in saved.next_ids.items():
                Path(f"/proc/sys/kernel/{name}").write_text(str(number))


def _creations(state: SysVState) -> Iterator[as_pid.Step]:
    # Only a segment records its creator, so the other objects can share a child with it.
    any_pid = state.segments[0].creator if state.segments else 0
    yield from ((any_pid, partial(recreate.semaphore_set, group.info)) for group in state.sets)
    yield from ((any_pid, partial(recreate.message_queue, queue)) for queue, _ in state.queues)
    yield from ((segment.creator, partial(recreate.segment, segment)) for segment in state.segments)


def _last_uses(state: SysVState, messages: dict[MessageQueue, list[bytes]]) -> Iterator[as_pid.Step]:
    for queue, unread in messages.items():
        if unread:
            yield queue.last_sender, partial(recreate.send, queue, unread)
    for group in state.sets:
        for (_, number, value), pid in zip(group.semaphores(), group.last_users, strict=True):
            if pid or value:
                yield pid, partial(recreate.set_value, group.info, number, value)


async def _restore_segment_users(task: StoppedTask, segments: list[ShmSegment]) -> None:
    gone = []
    for segment in segments:
        if (pid := segment.last_user) and pid not in task.pids:
            gone.append((pid, partial(recreate.touch_segment, segment)))
        elif pid and remote_syscalls.SUPPORTED and await task.tracer.can_call(pid):
            address = await task.tracer.call(pid, "shmat", segment.id, 0, sysv_objects.SHM_RDONLY)
            if address > 0:
                await task.tracer.call(pid, "shmdt", address)
    await as_pid.run(task, gone)


def _examine(task: TaskProcesses) -> tuple[SysVState | None, list[int]]:
    """Return the objects, if there are any, and the processes that may have adjustments. This may raise `Refusal`."""
    with namespace.entered(task.shepherd or task.pids[0]):
        sets, queues, segments = sysv_objects.semaphore_sets(), sysv_objects.message_queues(), sysv_objects.segments()
        if not (sets or queues or segments):
            return None, []
        holders = _undo_holders(task)
        next_ids = {name: number for name in _NEXT_IDS if (number := sysv_objects.sysctl(name)) >= 0}
        state = SysVState([], [], segments, next_ids, [])
        for info in sets:
            with _unless_removed():
                state.sets.append(SavedSemaphores(info, sysv_objects.values(info), sysv_objects.last_users(info)))
        for queue in queues:
            with _unless_removed():
                state.queues.append((queue, recreate.limit_of(queue)))
        (_check_pod if task.isolation.has_own_ipc else _check_plain)(task, state)
    operated = [info for info in sets if info.operated]
    if operated:
        _check_undo(task, operated, holders)
    return state, holders if operated else []


@contextmanager
def _unless_removed() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EIDRM):
            raise


def _undo_holders(task: TaskProcesses) -> list[int]:
    """Return the processes that have a SEM_UNDO list.

    They differ from the calling thread, which has no list because it has just changed its IPC namespace.
    """
    pids = []
    for pid in task.pids:
        with suppress(ProcessLookupError):
            if syscall("kcmp", threading.get_native_id(), pid, syscalls.KCMP_SYSVSEM, 0, 0):
                pids.append(pid)
    return pids


def _check_undo(task: TaskProcesses, operated: list[SemaphoreSet], holders: list[int]) -> None:
    read_only = task.spec.user.uid and task.isolation.has_own_ipc and any(not info.mode & 0o200 for info in operated)
    if holders and (read_only or not remote_syscalls.SUPPORTED):
        raise _unreadable(task, holders[0])
    if len(holders) * sum(info.count for info in operated) > MAX_PAIRS:
        raise _over_limit(f"Its processes and the SysV semaphores that they may hold make over {MAX_PAIRS} pairs.")


def _check_pod(task: TaskProcesses, state: SysVState) -> None:
    users = {pid for group in state.sets for pid in group.last_users}
    users |= {pid for queue, _ in state.queues for pid in (queue.last_sender, queue.last_receiver)}
    users |= {pid for segment in state.segments for pid in (segment.creator, segment.last_user)}
    if len(users) > MAX_USERS:
        raise _over_limit(f"Its SysV objects were last used by over {MAX_USERS} different processes.")
    for queue, _ in state.queues:
        largest_message = min(queue.used_bytes, sysv_objects.sysctl("msgmax"))
        if queue.used_bytes > sysv_objects.sysctl("msgmnb") or largest_message > recreate.MAX_MESSAGE_BYTES:
            problem = f"Its SysV message queue {queue.id} may hold more, or larger messages, than CRIU can restore."
            raise Refusal([Reason(_CODE, f"{problem} The task can move once it has read them.")])
    if state.segments and sysv_objects.sysctl("shm_rmid_forced"):
        problem = "It has set kernel.shm_rmid_forced, under which a move would destroy its SysV memory."
        raise Refusal([Reason(_CODE, f"{problem} The task can move once that is 0.")])
    sizes = {segment.id: segment.size for segment in state.segments if segment.attachments}
    for pid in task.pids if sizes else ():
        if not _attached_whole(pid, sizes):
            problem = "has unmapped a part of a SysV memory segment, which CRIU cannot restore."
            raise task.refusal(_CODE, pid, f"{problem} The task can move once it has detached the rest.")


def _attached_whole(pid: int, sizes: dict[int, int]) -> bool:
    """Return whether each segment that a process has attached is still mapped completely.

    mprotect splits an attachment into several mappings, which must follow one another from its start to its end.
    """
    expected = None
    for *numbers, inode in _ATTACHED.findall(read(f"/proc/{pid}/maps")):
        start, end, offset = (int(number, 16) for number in numbers)
        if (start, offset, inode) != (expected or (start, 0, inode)):
            return False
        reached = offset + end - start
        expected = (end, reached, inode) if reached < sizes.get(int(inode), 0) else None
    return expected is None


def _check_plain(task: TaskProcesses, state: SysVState) -> None:
    """Refuse a plain process that has used one of its host's SysV objects, or is waiting for one.

    An object may record an earlier process with the same PID, so its time stamp is checked too.
    """
    uses: list[tuple[str, IpcObject, list[int]]] = [("semaphore", obj.info, obj.last_users) for obj in state.sets]
    uses += [("message queue", queue, [queue.last_sender, queue.last_receiver]) for queue, _ in state.queues]
    uses += [("memory segment", obj, [obj.creator, obj.last_user]) for obj in state.segments if not obj.attachments]
    booted_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    for kind, obj, users in uses:
        for pid in {*users} & {*task.pids}:
            process = process_info.identify(pid)
            if process and booted_at + process.start_ticks / os.sysconf("SC_CLK_TCK") < obj.active_at + 2:
                raise _uses_host_object(task, pid, kind)
    kinds = {"semop": "semaphore", "semtimedop": "semaphore", "msgsnd": "message queue", "msgrcv": "message queue"}
    waits = {str(X86_64[name]): kind for name, kind in kinds.items()}
    for thread, pid in task.injectable_threads.items():
        number = read(f"/proc/{pid}/task/{thread}/syscall").partition(" ")[0]
        if number in waits:
            raise _uses_host_object(task, pid, waits[number])


def _uses_host_object(task: TaskProcesses, pid: int, kind: str) -> Refusal:
    return task.refusal(_CODE, pid, f"uses a SysV {kind} of this host's. Start it with `sojourn run`.")


def _unreadable(task: TaskProcesses, pid: int) -> Refusal:
    problem = "may hold a SysV semaphore with SEM_UNDO. That can be read only on x86-64, in a set that it may change."
    return task.refusal(_CODE, pid, f"{problem} The task can move once that set is removed.")


def _over_limit(problem: str) -> Refusal:
    return Refusal([Reason(_CODE, f"{problem} The task can move once it has fewer.")])
