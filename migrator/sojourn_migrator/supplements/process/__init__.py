"""Carries what threads are in the middle of: their system calls, timed waits, timers and robust mutexes."""

from sojourn_migrator.supplements.process.calls import InterruptedCalls
from sojourn_migrator.supplements.process.robust import RobustLists
from sojourn_migrator.supplements.process.timerfds import Timerfds
from sojourn_migrator.supplements.process.timers import SignalTimers
from sojourn_migrator.supplements.process.waits import TimedWaits

FIRST = (InterruptedCalls(), TimedWaits())
ALL = (RobustLists(), SignalTimers(), Timerfds())
