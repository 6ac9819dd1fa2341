"""Carries out signals, suspensions and cancellations, each once."""

import asyncio
import os
import re
import signal
import time
from contextlib import suppress

from sojourn.model.signals import SignalAction, SignalRequest
from sojourn.protocol.signals import HOLD_PLACED_BY, HOLDS_LIFTED_BY, LOCK_HOLD, accept, kills_all
from sojourn.system.cgroups import counter
from sojourn.system.procfs import read
from sojourn_migrator.keeper.kept_task import KeptTask
from sojourn_migrator.linux import process_tree

_SIGNAL_HOLD = "signal"
_FOR_ALL = (signal.SIGSTOP, signal.SIGCONT)
_RANK_MARK = re.compile("\0(PMI_RANK|OMPI_COMM_WORLD_RANK|PVMEPID|SOJOURN_PVM_MASTER)=")
_FREEZING_SECONDS = 1.0  # a process that is stuck in the kernel runs nothing either


async def carry_out(custody: KeptTask, notice: SignalRequest) -> None:
    if not accept(custody, notice, time.time()):
        return
    if notice.action in (SignalAction.SIGNAL, SignalAction.CANCEL):
        await _signal(custody, notice)
        return
    holds = custody.holds
    if notice.action is SignalAction.RESUME:
        if custody.streams.terminal:
            custody.streams.terminal.continue_foreground()
        if holds.reasons:  # or its locks are still to be taken
            holds.reasons = ()
            holds.lift(LOCK_HOLD)
    for hold in HOLDS_LIFTED_BY.get(notice.action, ()):
        holds.lift(hold)
    if notice.action in HOLD_PLACED_BY:
        holds.place(HOLD_PLACED_BY[notice.action])
    if notice.action is SignalAction.SUSPEND:
        await _frozen(custody)


async def _signal(custody: KeptTask, notice: SignalRequest) -> None:
    holds, cancels = custody.holds, notice.action is SignalAction.CANCEL
    custody.stop_wrapping()
    if kills_all(notice):
        custody.cgroup.kill()
        return
    holds.place(_SIGNAL_HOLD)  # so that no fork can slip between the list and the signals
    try:
        await _frozen(custody)
        everybody = [pid for pid in custody.cgroup.processes() if pid != custody.shepherd_pid]
        spared = custody.charter.spec.launches and not notice.to_launchers and notice.signal not in _FOR_ALL
        firsts = _ranks(everybody) if spared else _firsts(custody, everybody)
        meant = [pid for first in firsts for pid in process_tree.tree(first)] if spared else everybody
        for pid in firsts if notice.first_only else set(meant):
            _send(pid, notice.signal)
        for pid in everybody if cancels else ():
            if process_tree.stat_fields(pid)[:1] == ["T"]:
                _send(pid, signal.SIGCONT)
    finally:
        for hold in (_SIGNAL_HOLD, *HOLDS_LIFTED_BY.get(notice.action, ())):
            holds.lift(hold)


def _firsts(custody: KeptTask, pids: list[int]) -> list[int]:
    """If the first process has ended, those that it left behind take its place."""
    orphans = [pid for pid in pids if process_tree.stat_fields(pid)[1:2] == [str(custody.shepherd_pid)]]
    return [custody.first_pid] if custody.first_pid in orphans else orphans


def _ranks(pids: list[int]) -> list[int]:
    """The first processes of the program itself, which its launcher has marked."""
    marked = [pid for pid in pids if _RANK_MARK.search("\0" + read(f"/proc/{pid}/environ"))]
    return [pid for pid in marked if int(process_tree.stat_fields(pid)[1]) not in marked]


def _send(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)


async def _frozen(custody: KeptTask) -> None:
    deadline = asyncio.get_running_loop().time() + _FREEZING_SECONDS
    while not counter(custody.cgroup.read("cgroup.events"), "frozen") and asyncio.get_running_loop().time() < deadline:
        await asyncio.sleep(0.001)
