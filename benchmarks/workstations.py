"""Harchol-Balter and Downey's trace of six workstations, at 16 MiB a process and with the measured costs."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from msgspec.structs import replace

from benchmarks.harness import Result
from benchmarks.replay import Estimate, Replay, public_trace
from sojourn.simulator.pool import SimulatedPool, SimulationSettings, Strategy, SubmittedJob
from sojourn.simulator.workload import Job, Machine

TUNING, HELD_OUT = (0, 2, 4, 6), (1, 3, 5, 7)  # hours
SETTING = SimulationSettings((Machine(),) * 6)
BLOCK_SECONDS = 600
OTHERS_PLACEMENT = ("round-robin", "least-loaded", "opportunity-placement")
OTHER_SHORT_SECONDS = (0.25, 4.0)
_SPARE_HOSTS = 60


class _OnSpareHosts(Strategy):
    """Every task has an idle host that is none of the six, which shows how much delay no policy can remove."""

    def place(self, batch: SubmittedJob) -> None:
        self.pool.start(batch, 0, min(self.pool.hosts[len(SETTING.machines) :], key=lambda host: host.load))


def _least_slowdown(hours: Sequence[Sequence[Job]]) -> float:
    setting = replace(SETTING, machines=SETTING.machines + (Machine(),) * _SPARE_HOSTS)
    return fmean(slowdown for jobs in hours for slowdown in SimulatedPool(jobs, setting, _OnSpareHosts).run().slowdowns)


def _percent_below(replay: Replay, rivals: Sequence[str]) -> Estimate:
    return replay.estimate(lambda means: 100 * (1 - (means["sojourn"] - 1) / (min(means[one] for one in rivals) - 1)))


def run() -> Iterator[Result]:
    if (trace := public_trace("CSD-trace.csv.xz")) is None:
        return
    hours = [[job for job in trace.jobs if job.submit_seconds // 3600 == hour] for hour in HELD_OUT]
    replay = Replay(hours, SETTING, BLOCK_SECONDS)
    print(f"{replay.table()}\n  with a spare host for each task: {_least_slowdown(hours):.4f}", flush=True)
    for seconds in OTHER_SHORT_SECONDS:
        other = Replay(hours, replace(SETTING, short_seconds=seconds), BLOCK_SECONDS, (*OTHERS_PLACEMENT, "sojourn"))
        print(f"  with --short {seconds:g}s, % below the others' placement: {_percent_below(other, OTHERS_PLACEMENT)}")
    for whose, rivals in (("others'", OTHERS_PLACEMENT), ("any", (*OTHERS_PLACEMENT, "sojourn-placement"))):
        cut = _percent_below(replay, rivals)
        yield Result(f"six workstations, delay below the best of {whose} placement", cut.value, None, "%", str(cut))
