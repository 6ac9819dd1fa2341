"""A real Slurm with its settings for high throughput, and a timer for commands that suits both clusters."""

import json
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.cluster.lab import PYTHON, Lab
from tests.cluster.slurm_lab import SlurmLab

# From Slurm's High Throughput Computing Administration Guide. Its example's delays between scheduling runs suit
# thousands of cores, and would leave a few cores idle most of the time, so they are 0 here.
HIGH_THROUGHPUT = """
AccountingStorageType=accounting_storage/none
JobAcctGatherType=jobacct_gather/none
JobCompType=jobcomp/none
MaxJobCount=500000
MessageTimeout=30
MinJobAge=2
PriorityType=priority/basic
SchedulerType=sched/builtin
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,partition_job_depth=500,sched_max_job_start=200
SlurmctldPort=6820-6823
SlurmctldDebug=error
SlurmdDebug=error
"""
# Timed on the host, since entering one takes longer than a command.
_TIMER = """
import json, subprocess, sys, time

def seconds():
    began = time.monotonic()
    subprocess.run(sys.argv[2:], stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - began

print(json.dumps([seconds() for _ in range(int(sys.argv[1]))]))
"""


@contextmanager
def a_slurm(nodes: int, cpus: int) -> Iterator[SlurmLab]:
    slurm = SlurmLab()
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield slurm.open(Path(folder), nodes, cpus, HIGH_THROUGHPUT, accounting=False)
    finally:
        slurm.close()


def seconds_on_host(cluster: Lab, *command: str, calls: int = 1) -> float:
    """Return the median time of an ordinary user's command on h1."""
    timed = cluster.sh("h1", PYTHON, "-c", _TIMER, str(calls), *command, user="user1", timeout=3600)
    return statistics.median(json.loads(timed.stdout))
