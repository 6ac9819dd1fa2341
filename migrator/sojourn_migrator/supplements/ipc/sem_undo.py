"""Reads and sets the adjustments that SEM_UNDO keeps for a process, through system calls in that process.

The kernel shows the adjustments nowhere. But semop fails with ERANGE if an adjustment would leave the range of 16 bits,
and a failed semop changes nothing. A series of operations whose last one must fail therefore tests an adjustment
without leaving a trace.
"""

import errno
from collections.abc import Iterator
from typing import NamedTuple

from sojourn.errors import SojournError
from sojourn.model.reasons import ReasonCode
from sojourn.model.record import Record
from sojourn_migrator.linux.remote_syscalls import Syscall
from sojourn_migrator.supplements.base import StoppedTask
from sojourn_migrator.supplements.ipc.sysv_objects import SEM_UNDO, SemOperation, semop_args

_LOWEST, _HIGHEST = -32768, 32767  # The second is also a semaphore's highest value.
_BATCH_SIZE = 48  # the semaphores that fit in one semop, which takes up to 500 operations


class Semaphore(NamedTuple):
    """Identifies one semaphore of a set, and holds its value."""

    set_id: int
    number: int
    value: int


class UndoAdjustment(Record, frozen=True):
    """Records the amount that the kernel will add to a semaphore when a process exits."""

    pid: int
    semaphore: Semaphore
    amount: int


def _shift(semaphore: Semaphore, *amounts: int) -> Iterator[SemOperation]:
    """Yield the operations that take the value to 0 and add each amount to the adjustment. The value ends at 0."""
    number = semaphore.number
    yield number, -semaphore.value, 0
    # This fails if another process of the host has changed the value of a plain process's semaphore.
    yield number, 0, 0
    for amount in amounts:
        rest = amount
        while step := max(-_HIGHEST, min(rest, _HIGHEST)):
            yield number, abs(step), SEM_UNDO if step < 0 else 0
            yield number, -abs(step), SEM_UNDO if step > 0 else 0
            rest -= step


def _test_call(pid: int, semaphores: list[Semaphore], *amounts: int) -> Syscall:
    """Return a semop that always fails, and fails with ERANGE if adding the amounts overflows an adjustment."""
    operations = [operation for semaphore in semaphores for operation in _shift(semaphore, *amounts)]
    return Syscall(pid, pid, "semop", (semaphores[0].set_id, *semop_args([*operations, (semaphores[0].number, -1, 0)])))


async def _overflows(task: StoppedTask, tests: list[Syscall]) -> list[bool]:
    """Make the test calls, and return for each whether an adjustment overflowed."""
    results = await task.tracer.calls(tests)
    for test, result in zip(tests, results, strict=True):
        # A plain process may not use most of its host's semaphores, and others may be removed meanwhile.
        if result not in (-errno.ERANGE, -errno.EAGAIN) and task.isolation.has_own_ipc:
            problem = f"may hold a SysV semaphore with SEM_UNDO, which cannot be read ({errno.errorcode[-result]})."
            remedy = "The task can move once that set is removed."
            raise task.refusal(ReasonCode.SYSV_IPC, test.pid, f"{problem} {remedy}")
    return [result == -errno.ERANGE for result in results]


async def find(task: StoppedTask, pids: list[int], sets: list[list[Semaphore]]) -> list[tuple[int, Semaphore]]:
    """Return each pair of a PID and a semaphore whose adjustment is not 0."""
    groups = [(pid, group) for pid in pids for semaphores in sets for group in _batches(semaphores)]
    for _ in range(2):  # Test whole batches first, and then each semaphore of the batches that overflowed.
        answers = await _overflows(task, [_test_call(*group, _HIGHEST, _LOWEST - _HIGHEST) for group in groups])
        groups = [(pid, [sem]) for (pid, group), over in zip(groups, answers, strict=True) if over for sem in group]
    return [(pid, semaphore) for pid, (semaphore,) in groups]


def _batches(semaphores: list[Semaphore]) -> list[list[Semaphore]]:
    return [semaphores[start : start + _BATCH_SIZE] for start in range(0, len(semaphores), _BATCH_SIZE)]


async def measure(task: StoppedTask, found: list[tuple[int, Semaphore]]) -> list[UndoAdjustment]:
    """Return the adjustments. A binary search finds how far each is above the lowest possible adjustment."""
    margins = [0] * len(found)
    for bit in (1 << shift for shift in reversed(range(16))):
        tests = [_test_call(pid, [sem], -(known | bit)) for (pid, sem), known in zip(found, margins, strict=True)]
        margins = [known | bit * (not over) for known, over in zip(margins, await _overflows(task, tests), strict=True)]
    return [UndoAdjustment(pid, sem, known + _LOWEST) for (pid, sem), known in zip(found, margins, strict=True)]


async def restore(task: StoppedTask, adjustments: list[UndoAdjustment]) -> None:
    calls = []
    for undo in adjustments:
        operations = [*_shift(undo.semaphore, undo.amount), (undo.semaphore.number, undo.semaphore.value, 0)]
        calls.append(Syscall(undo.pid, undo.pid, "semop", (undo.semaphore.set_id, *semop_args(operations))))
    if failure := min(await task.tracer.calls(calls), default=0):
        raise SojournError(f"The task's SEM_UNDO could not be restored: semop gave {errno.errorcode[-failure]}.")
