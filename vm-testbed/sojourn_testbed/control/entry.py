"""Runs a command on a host, or at the site. It changes the calling process for good, so that process does nothing else.

As a program: `python -m sojourn_testbed.control.entry TESTBED HOST CGROUP USER COMMAND...`, where USER may be empty.
"""

import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from sojourn_testbed.base import launch, linux
from sojourn_testbed.base.layout import PATH, ROLES, SITE, Layout, require_root

_SI_KERNEL = 0x80


def command_line(layout: Layout, host: str, cgroup: str, user: str | None, command: Sequence[str]) -> list[str]:
    return [
        sys.executable,
        "-I",
        "-m",
        "sojourn_testbed.control.entry",
        layout.name,
        host,
        cgroup,
        user or "",
        *command,
    ]


def run(layout: Layout, host: str, cgroup: str, user: str | None, command: Sequence[str]) -> NoReturn:
    """Exits with the command's status. In a daemon's cgroup, it leaves the command running and exits at once."""
    require_root()
    if host != SITE:
        layout.require(host)
    init = layout.init_pid(host)
    if host != SITE and layout.has_guests:
        from sojourn_testbed.qemu import relay

        relay.run(layout, host, user, command)
    kinds = ["net"] if host == SITE else linux.NAMESPACES
    namespaces = {kind: os.open(f"/proc/{init}/ns/{kind}", os.O_RDONLY) for kind in kinds}
    if "pid" in namespaces:  # this moves only the children to come
        linux.setns(namespaces.pop("pid"))

    on_terminal = any(map(os.isatty, range(3)))

    def become_command() -> NoReturn:
        (layout.cgroup / host / cgroup).enter()
        for fd in namespaces.values():
            linux.setns(fd)
        os.chdir("/" if cgroup in ROLES else layout.shared)
        environment = os.environ | {"PWD": os.getcwd()} | ({} if host == SITE else {"PATH": PATH})
        if user:
            environment |= launch.become(user, host)
        if cgroup not in ROLES:
            linux.signal_when_parent_dies(signal.SIGKILL)
            if not on_terminal:  # as over ssh; CRIU cannot dump a session whose leader is outside the host
                os.setsid()
        elif os.fork():  # the host's init adopts the daemon
            os._exit(0)
        else:
            os.setsid()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        launch.execute(command, environment, host)

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*launch.PASSED_ON, signal.SIGCHLD})
    child = os.fork()
    if not child:
        launch.reporting(become_command)
    os.closerange(0, os.sysconf("SC_OPEN_MAX"))  # or a stream that the command closes would stay open
    os._exit(_attend(child, on_terminal))


def _attend(child: int, on_terminal: bool) -> int:
    leads = os.getsid(0) == os.getpid()
    while True:
        received = signal.sigwaitinfo({*launch.PASSED_ON, signal.SIGCHLD})
        if received.si_signo == signal.SIGCHLD:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                return launch.exit_code(status)
        # What a terminal sends has reached its whole group, except the hang-up, which goes to the session's leader.
        elif received.si_code != _SI_KERNEL or not on_terminal or (received.si_signo == signal.SIGHUP and leads):
            os.kill(child, received.si_signo)


if __name__ == "__main__":
    launch.reporting(lambda: run(Layout(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4], sys.argv[5:]))
