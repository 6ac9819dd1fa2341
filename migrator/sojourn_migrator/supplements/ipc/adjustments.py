"""Reads and sets the adjustments that SEM_UNDO keeps for a process, with calls in that process.

The kernel shows them nowhere. But semop gives ERANGE if an adjustment would leave the range of 16 bits, and a failed
semop changes nothing. So a series of operations that ends in one that must fail asks a question and leaves no trace.
"""

import errno
from collections.abc import Iterator
from typing import NamedTuple

from sojourn.errors import SojournError
from sojourn.model.reasons import ReasonCode
from sojourn.model.record import Record
from sojourn_migrator.linux.remote_syscalls import Syscall
from sojourn_migrator.supplements.base import Stopped
from sojourn_migrator.supplements.ipc.objects import SEM_UNDO, Operation, packed

_LOWEST, _HIGHEST = -32768, 32767  # the second is also a semaphore's highest value
_AT_ONCE = 48  # semaphores in one call, which takes 500 operations


class Semaphore(NamedTuple):
    set_id: int
    number: int
    value: int


class Adjustment(Record, frozen=True):
    pid: int
    semaphore: Semaphore
    amount: int


def _shift(semaphore: Semaphore, *amounts: int) -> Iterator[Operation]:
    """Takes the value to 0, and adds each amount to the adjustment. The value is 0 again after that."""
    number = semaphore.number
    yield number, -semaphore.value, 0
    yield number, 0, 0  # another process of the host may have changed the value of a plain process's semaphore
    for amount in amounts:
        rest = amount
        while step := max(-_HIGHEST, min(rest, _HIGHEST)):
            yield number, abs(step), SEM_UNDO if step < 0 else 0
            yield number, -abs(step), SEM_UNDO if step > 0 else 0
            rest -= step


def _question(pid: int, semaphores: list[Semaphore], *amounts: int) -> Syscall:
    operations = [operation for semaphore in semaphores for operation in _shift(semaphore, *amounts)]
    return Syscall(pid, pid, "semop", (semaphores[0].set_id, *packed([*operations, (semaphores[0].number, -1, 0)])))


async def _overflow(task: Stopped, questions: list[Syscall]) -> list[bool]:
    results = await task.tracer.calls(questions)
    for question, result in zip(questions, results, strict=True):
        # Most of a host's semaphores are closed to a plain process, or are removed meanwhile.
        if result not in (-errno.ERANGE, -errno.EAGAIN) and task.isolation.has_own_ipc:
            problem = f"may hold a SysV semaphore with SEM_UNDO, which cannot be read ({errno.errorcode[-result]})."
            remedy = "The task can move once that set is removed."
            raise task.refusal(ReasonCode.SYSV_IPC, question.pid, f"{problem} {remedy}")
    return [result == -errno.ERANGE for result in results]


async def find(task: Stopped, pids: list[int], sets: list[list[Semaphore]]) -> list[tuple[int, Semaphore]]:
    """Returns each process and semaphore whose adjustment is not 0."""
    groups = [(pid, group) for pid in pids for semaphores in sets for group in _batches(semaphores)]
    for _ in range(2):  # first many at once, and then one by one
        answers = await _overflow(task, [_question(*group, _HIGHEST, _LOWEST - _HIGHEST) for group in groups])
        groups = [(pid, [one]) for (pid, group), yes in zip(groups, answers, strict=True) if yes for one in group]
    return [(pid, semaphore) for pid, (semaphore,) in groups]


def _batches(semaphores: list[Semaphore]) -> list[list[Semaphore]]:
    return [semaphores[start : start + _AT_ONCE] for start in range(0, len(semaphores), _AT_ONCE)]


async def measure(task: Stopped, found: list[tuple[int, Semaphore]]) -> list[Adjustment]:
    """Finds each bit by bit: an adjustment is at least as large as the most that can be taken from it, less 32768."""
    room = [0] * len(found)
    for bit in (1 << place for place in reversed(range(16))):
        questions = [_question(pid, [one], -(known | bit)) for (pid, one), known in zip(found, room, strict=True)]
        room = [known | bit * (not yes) for known, yes in zip(room, await _overflow(task, questions), strict=True)]
    return [Adjustment(pid, one, known + _LOWEST) for (pid, one), known in zip(found, room, strict=True)]


async def restore(task: Stopped, adjustments: list[Adjustment]) -> None:
    calls = []
    for one in adjustments:
        operations = [*_shift(one.semaphore, one.amount), (one.semaphore.number, one.semaphore.value, 0)]
        calls.append(Syscall(one.pid, one.pid, "semop", (one.semaphore.set_id, *packed(operations))))
    if failure := min(await task.tracer.calls(calls), default=0):
        raise SojournError(f"The task's SEM_UNDO could not be restored: semop gave {errno.errorcode[-failure]}.")
