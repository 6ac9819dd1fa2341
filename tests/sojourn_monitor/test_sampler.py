"""Tests the sampler on real cgroups with real load. A cgroup of the test stands for the host."""

import os
import secrets
import signal
import subprocess
import sys
import time

import pytest

from sojourn.balancer.state.file_use import KERNEL_SHARE
from sojourn.system.cgroups import Cgroup, mounts
from sojourn.text import MIB
from sojourn_monitor.sampler import Sampler

pytestmark = pytest.mark.alone

CAP = 0.25
SPIN = ("sh", "-c", "while :; do :; done")
SLEEP = ("sleep", "600")


class Host:
    def __init__(self):
        self.root = Cgroup(f"sojourn-test-{secrets.token_hex(4)}")
        self.pods, self.processes = self.root / "pods", []

    def build(self):
        self.pods.create(("memory", "cpu"))
        if "cpu" in mounts():
            self.root.write("cpu.cfs_period_us", 20_000, "cpu")
            self.root.write("cpu.cfs_quota_us", int(CAP * 20_000), "cpu")
        else:
            self.root.write("cpu.max", f"{int(CAP * 20_000)} 20000")

    def run(self, group, command):
        group.create()
        self.processes.append(subprocess.Popen(command, preexec_fn=group.enter))  # noqa: PLW1509

    def sample_until(self, condition):
        """Return the first sample that meets the condition. Each sample is a mean over the pause before it."""
        sampler, deadline = Sampler(self.pods), time.monotonic() + 30
        sampler.sample()
        while True:
            time.sleep(0.3)
            if condition(sample := sampler.sample()):
                return sample
            assert time.monotonic() < deadline, sample

    def remove(self):
        for process in self.processes:
            process.kill()
            process.wait()
        self.root.remove()


@pytest.fixture
def host():
    host = Host()
    try:
        host.build()
        yield host
    finally:
        host.remove()


def test_capacity_and_memory_are_those_of_the_limits_above(host):
    host.root.write("memory.limit_in_bytes" if "memory" in mounts() else "memory.max", 200 * MIB, "memory")
    sample = Sampler(host.pods).sample()
    assert (sample.cpus, sample.memory_bytes, sample.owner_load, sample.tasks) == (CAP, 200 * MIB, 0, ())
    assert 0 < sample.memory_free_bytes <= 200 * MIB


def test_a_capped_task_uses_its_share_but_wants_a_whole_core(host):
    host.run(host.pods / "k3f9.0-aaaa", SPIN)
    sample = host.sample_until(
        lambda sample: all(CAP / 2 < one.cpu < CAP * 1.3 < 0.7 < one.load for one in sample.tasks)
    )
    assert ([task.task for task in sample.tasks], sample.owner_load) == (["k3f9.0"], 0)


def test_every_runnable_process_of_a_task_counts(host):
    for _ in range(3):
        host.run(host.pods / "k3f9.0-aaaa", SPIN)
    assert host.sample_until(lambda sample: sample.tasks[0].load > 2.5).tasks[0].load <= 3


def test_the_owners_load_is_told_apart_from_the_tasks(host):
    host.run(host.pods / "k3f9.0-aaaa", SLEEP)
    host.run(host.root / "owner", SPIN)
    assert host.sample_until(lambda sample: sample.owner_load > 0.7 and sample.tasks[0].load < 0.05).owner_load < 1.5


def test_a_tasks_memory_is_measured(host):
    host.run(host.pods / "k3f9.0-aaaa", (sys.executable, "-Sc", "import signal; x = b'x' * (40 << 20); signal.pause()"))
    assert host.sample_until(lambda sample: sample.tasks[0].memory_bytes >= 40 * MIB).tasks[0].memory_bytes < 80 * MIB


def test_a_pod_is_reported_from_its_second_sample_until_it_goes(host):
    sampler, pod = Sampler(host.pods), host.pods / "k3f9.0-aaaa"
    pod.create()
    assert [len(sampler.sample().tasks) for _ in range(2)] == [0, 1]
    pod.remove()
    assert sampler.sample().tasks == ()


def test_a_task_that_copies_is_in_the_kernel_and_one_that_spins_is_not(host):
    host.run(host.pods / "k3f9.0-a", ("dd", "if=/dev/zero", "of=/dev/null", "bs=1M"))
    host.run(host.pods / "k3f9.1-a", SPIN)

    def differ(sample):
        shares = {task.task: task.kernel_cpu / task.cpu for task in sample.tasks if task.cpu}
        return len(shares) == 2 and shares["k3f9.0"] > 0.5 and shares["k3f9.1"] < KERNEL_SHARE

    host.sample_until(differ)


def test_a_task_that_was_idle_is_measured_again_in_the_first_sample_after_it_has_run(host):
    grow = "import os; os.kill(os.getpid(), 19); x = b'x' * (40 << 20); os.kill(os.getpid(), 19)"
    host.run(host.pods / "k3f9.0-a", (sys.executable, "-Sc", grow))
    sampler, pid = Sampler(host.pods), host.processes[0].pid
    os.waitpid(pid, os.WUNTRACED)
    samples = [sampler.sample().tasks for _ in range(5) if not time.sleep(0.05)]
    assert samples[-1][0] is samples[-2][0]
    os.kill(pid, signal.SIGCONT)
    os.waitpid(pid, os.WUNTRACED)
    (task,) = sampler.sample().tasks
    assert task.memory_bytes > 30 * MIB
    assert task.cpu > 0
