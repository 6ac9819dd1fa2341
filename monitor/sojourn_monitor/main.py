"""The `sojourn-monitor` command: a sample a second, to the balancer."""

import asyncio
import logging
import time

from sojourn.daemon import startup, systemd
from sojourn.errors import SojournError
from sojourn.membership.members import Role
from sojourn.messages.reports import ReportSample
from sojourn.rpc.zmq_transport import Transport
from sojourn.system.cgroups import Cgroup
from sojourn_monitor.sampler import Sampler

log = logging.getLogger(__name__)
INTERVAL_SECONDS = 1.0


async def serve(setting: startup.DaemonContext) -> None:
    wire = Transport(setting.identity, setting.members)
    sampler = Sampler(Cgroup(setting.config.local.cgroup))
    log.info("Watching %s, which has %g cores for tasks.", setting.host, sampler.sample().cpus)
    systemd.report_ready()
    due, complaint = time.monotonic() + INTERVAL_SECONDS / 5, ""
    while True:
        await asyncio.sleep(due - time.monotonic())
        due = time.monotonic() + INTERVAL_SECONDS
        try:
            await wire.ask_balancer(ReportSample(sampler.sample()), INTERVAL_SECONDS)
            complaint = ""
        except SojournError as error:
            if str(error) != complaint:
                complaint = str(error)
                log.warning("A sample was not delivered. %s", error)


def main() -> None:
    startup.run(Role.MONITOR, "Reports this host's load to the balancer. It needs no privilege.", serve)
