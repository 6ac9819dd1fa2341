"""Switches a host or the site on and off, by creating and removing its cgroups, namespaces and network link."""

import sys

import msgspec

from sojourn.errors import SojournError
from sojourn.model.record import Record
from sojourn.system import cgroups
from sojourn_testbed.base import processes
from sojourn_testbed.base.layout import INIT, KEEPERS, LOAD, OWNER, PROBE, SITE, TASKS, Layout, roles_of
from sojourn_testbed.host import network
from sojourn_testbed.qemu import machine

_PERIOD_MICROSECONDS = 10_000
_WEIGHT_PER_HOST, _OWNERS_WEIGHT, _MAX_WEIGHT = 4, 4, 100  # in units of one ordinary process's CPU weight


class CpuCap(Record, frozen=True):
    """Limits a host's tasks and owner together to a share of one core."""

    core: int
    share: float


def save_cap(layout: Layout, host: str, cap: CpuCap) -> None:
    (layout.record(host) / "cap.json").write_bytes(msgspec.json.encode(cap))


def start_site(layout: Layout) -> None:
    for part in (INIT, OWNER):
        (layout.cgroup / SITE / part).create()
    _start_init(layout, SITE)
    network.build_bridge(layout)


def switch_on(layout: Layout, host: str, processor: str | None = None) -> None:
    if layout.has_guests:
        (layout.cgroup / host).create(("cpu",))
        _set_cpu_weight(layout)
        machine.start(layout, host, processor)
    else:
        _start_namespaces(layout, host)
    network.Cable(layout, host).plug()


def _start_namespaces(layout: Layout, host: str) -> None:
    for part in (INIT, KEEPERS, PROBE, OWNER, TASKS, *roles_of(host)):
        (layout.cgroup / host / part).create()
    if (cap_file := layout.record(host) / "cap.json").exists():
        _apply_cap(msgspec.json.decode(cap_file.read_bytes(), type=CpuCap), layout.cgroup / host)
        _set_cpu_weight(layout)
    _start_init(layout, host)


def switch_off(layout: Layout, host: str) -> None:
    """Kill a host as a power cut would.

    The host is frozen first, so that it cannot notice losing its link. It is then unplugged, so that its closing
    sockets cannot notify their peers.
    """
    cgroup = layout.cgroup / host
    if cgroup.populated():
        cgroup.write("cgroup.freeze", 1)
    network.Cable(layout, host).unplug()
    processes.kill_and_remove(cgroup)


def _apply_cap(cap: CpuCap, host: cgroups.Cgroup) -> None:
    load, owner = host / LOAD, host / OWNER
    load.create(("cpu", "cpuset"))
    load.write("cpuset.cpus", cap.core, "cpuset")
    if cap.share == 1:  # A quota would add nothing, and under one Linux 7.3 does not keep to the cgroups' weights.
        return
    # On Linux 7.3, busy processes directly under a quota starve the processes in its child cgroups.
    owner.create(("cpu",))
    owner.set_cpu_weight(_OWNERS_WEIGHT)
    quota = round(cap.share * _PERIOD_MICROSECONDS)
    if "cpu" in cgroups.mounts():
        load.write("cpu.cfs_period_us", _PERIOD_MICROSECONDS, "cpu")
        load.write("cpu.cfs_quota_us", quota, "cpu")
    else:
        load.write("cpu.max", f"{quota} {_PERIOD_MICROSECONDS}")


def _set_cpu_weight(layout: Layout) -> None:
    """Raise the testbed's CPU weight.

    By default, all hosts together would weigh as much as one process, and a busy machine would starve them.
    """
    weight = min(_WEIGHT_PER_HOST * len(layout.hosts()), _MAX_WEIGHT)
    if "cpu" in cgroups.mounts():
        layout.cgroup.write("cpu.shares", 1024 * weight, "cpu")
    else:
        layout.cgroup.write("cpu.weight", 100 * weight)


def _start_init(layout: Layout, host: str) -> None:
    command = [sys.executable, "-I", "-m", "sojourn_testbed.host.init", layout.name, host]
    result = processes.capture(command, f"start {host}")
    if result.stderr or not layout.running(host):
        raise SojournError(f"Could not start {host}: {processes.last_line(result.stderr) or 'its init was killed'}.")
