"""Draws an office's owners and jobs from a seed. Time 0 is the beginning of a Monday."""

from collections.abc import Iterator
from enum import Enum
from itertools import count, takewhile
from random import Random
from typing import NamedTuple

from sojourn.simulator.workload import Job

MINUTE, HOUR, DAY, WEEK = 60.0, 3600.0, 86400.0, 604800.0
WORKING_DAYS = 5
# The working day is that of the regular staff in LBNL's Occupancy Simulator.
ARRIVAL_SECONDS, DEPARTURE_SECONDS, VARIATION_SECONDS = 8.5 * HOUR, 17.5 * HOUR, 30 * MINUTE
# Wang, Federspiel and Rubinstein's means for single-person offices, as LBNL's Modelica Buildings library has them.
MEAN_STAY_SECONDS, MEAN_BREAK_SECONDS = 4368.0, 2556.0
SLEEPING_SHARE = 0.44  # of office computers at night, by Webber and others
IDLE_SECONDS = 10 * MINUTE  # the default of `idle_time`
JOB_SECONDS = (HOUR, DAY, WEEK)
LOAD = 0.1  # the share of all cores' time that the jobs need, in equal parts for each length


class HostUse(Enum):
    """What a workstation is doing. Guests run only while it is open."""

    OPEN = "open"
    OWNED = "owned"
    ASLEEP = "asleep"


class Change(NamedTuple):
    """The moment at which a workstation's use changes. Before its first change, a workstation is open."""

    at_seconds: float
    use: HostUse


def owner_changes(seed: int, host: int, end_seconds: float, idle_seconds: float = IDLE_SECONDS) -> list[Change]:
    """Return one workstation's changes. A later end only adds changes, and the idle time changes no owner's habits."""
    draw, changes = Random(f"owner {seed} {host}"), list[Change]()
    for midnight in takewhile(lambda seconds: seconds < end_seconds, _working_days()):
        stays = list(_stays(draw, midnight))
        for began, ended in stays:
            if changes and changes[-1].at_seconds >= began:  # The owner is back before the host has opened.
                changes.pop()
            else:
                changes.append(Change(began, HostUse.OWNED))
            changes.append(Change(ended + idle_seconds, HostUse.OPEN))
        if draw.random() < SLEEPING_SHARE:
            changes[-1] = Change(stays[-1][1], HostUse.ASLEEP)
    return changes


def jobs(seed: int, weeks: int, cores: int, users: int, load_factor: float = 1.0) -> Iterator[Job]:
    """Yield jobs that random users submit at random times in working hours. A job's `home` is its user."""
    day_seconds = DEPARTURE_SECONDS - ARRIVAL_SECONDS
    for seconds in JOB_SECONDS:
        draw = Random(f"jobs {seed} {seconds}")
        each_week = LOAD * load_factor * cores * WEEK / (len(JOB_SECONDS) * seconds)
        working_days = 0.0
        while (working_days := working_days + draw.expovariate(each_week / WORKING_DAYS)) < weeks * WORKING_DAYS:
            week, days = divmod(working_days, WORKING_DAYS)
            day, share = divmod(days, 1)
            submit_seconds = week * WEEK + day * DAY + ARRIVAL_SECONDS + share * day_seconds
            yield Job(submit_seconds, seconds, draw.randrange(users))


def _working_days() -> Iterator[float]:
    return (week * WEEK + day * DAY for week in count() for day in range(WORKING_DAYS))


def _stays(draw: Random, midnight: float) -> Iterator[tuple[float, float]]:
    """Yield when each of the day's stays at the desk begins and ends."""
    now, departure = (
        midnight + seconds + draw.triangular(-VARIATION_SECONDS, VARIATION_SECONDS)
        for seconds in (ARRIVAL_SECONDS, DEPARTURE_SECONDS)
    )
    while now < departure:
        ended = min(departure, now + draw.expovariate(1 / MEAN_STAY_SECONDS))
        yield now, ended
        now = ended + draw.expovariate(1 / MEAN_BREAK_SECONDS)
