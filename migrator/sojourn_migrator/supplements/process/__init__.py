"""Carries what threads are in the middle of: their system calls, timed waits, timers and robust mutexes."""

from sojourn_migrator.supplements.process.interrupted_calls import InterruptedCalls
from sojourn_migrator.supplements.process.robust_mutexes import RobustLists
from sojourn_migrator.supplements.process.signal_timers import SignalTimers
from sojourn_migrator.supplements.process.timed_waits import TimedWaits
from sojourn_migrator.supplements.process.timerfds import Timerfds

FIRST = (InterruptedCalls(), TimedWaits())
ALL = (RobustLists(), SignalTimers(), Timerfds())
