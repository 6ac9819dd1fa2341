"""Carries what threads are in the middle of: system calls, vector code, the vDSO, waits, timers and robust mutexes."""

from sojourn_migrator.supplements.process.interrupted_calls import InterruptedCalls
from sojourn_migrator.supplements.process.robust_mutexes import RobustLists
from sojourn_migrator.supplements.process.signal_timers import SignalTimers
from sojourn_migrator.supplements.process.timed_waits import TimedWaits
from sojourn_migrator.supplements.process.timerfds import Timerfds
from sojourn_migrator.supplements.process.vdso import Vdso
from sojourn_migrator.supplements.process.vector_registers import VectorRegisters

FIRST = (InterruptedCalls(), VectorRegisters(), Vdso(), TimedWaits())
ALL = (RobustLists(), SignalTimers(), Timerfds())
