"""The self-test of a CRIU cleans up after itself, even if its caller is interrupted."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from sojourn.system.cgroups import UNIFIED, mounts
from tests.cluster.lab import until

CALLER = """
from sojourn_migrator.admin import criu_selftest
from sojourn_migrator.criu import installation
criu_selftest.failure_of(installation.chosen())
"""


@pytest.mark.alone
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_self_test_ends_its_pods(number):
    def cgroups():
        return set(Path(mounts()[UNIFIED]).glob("sojourn-trial-*"))

    before = cgroups()
    with subprocess.Popen([sys.executable, "-c", CALLER], start_new_session=True, stderr=subprocess.DEVNULL) as caller:
        until(lambda: cgroups() - before, "the self-test to begin")
        os.killpg(caller.pid, number)
    until(lambda: not cgroups() - before, "its pods to go")
