"""The `sojourn-monitor` command, which sends the balancer one sample each second."""

import asyncio
import logging
import resource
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


async def serve(context: startup.DaemonContext) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    transport = Transport(context.identity, context.members)
    sampler = Sampler(Cgroup(context.config.local.cgroup))
    log.info("Watching %s, which has %g cores for tasks.", context.host, sampler.sample().cpus)
    systemd.report_ready()
    due, last_error = time.monotonic() + INTERVAL_SECONDS / 5, ""
    while True:
        await asyncio.sleep(due - time.monotonic())
        due = time.monotonic() + INTERVAL_SECONDS
        try:
            await transport.ask_balancer(ReportSample(sampler.sample()), INTERVAL_SECONDS)
            last_error = ""
        except SojournError as error:
            if str(error) != last_error:
                last_error = str(error)
                log.warning("A sample was not delivered. %s", error)


def main() -> None:
    startup.run(Role.MONITOR, "Reports this host's load to the balancer. It needs no privilege.", serve)
