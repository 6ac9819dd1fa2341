"""Runs a command on a host or at the site. This changes the calling process for good, so it can do nothing else.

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
    module = "sojourn_testbed.control.entry"
    return [sys.executable, "-I", "-m", module, layout.name, host, cgroup, user or "", *command]


def run(layout: Layout, host: str, cgroup: str, user: str | None, command: Sequence[str]) -> NoReturn:
    """Run the command, and exit with its status. In a daemon's cgroup, leave the command running and exit at once."""
    require_root()
    if host != SITE:
        layout.require(host)
    init = layout.init_pid(host)
    if host != SITE and layout.has_guests:
        from sojourn_testbed.qemu import relay

        relay.run(layout, host, user, command)
    kinds = ["net"] if host == SITE else linux.NAMESPACES
    namespaces = {kind: os.open(f"/proc/{init}/ns/{kind}", os.O_RDONLY) for kind in kinds}
    if "pid" in namespaces:  # Entering a PID namespace affects only future children.
        linux.setns(namespaces.pop("pid"))

    on_terminal = any(map(os.isatty, range(3)))

    def become_command() -> NoReturn:
        (layout.cgroup / host / cgroup).enter()
        for fd in namespaces.values():
            linux.setns(fd)
        os.chdir("/" if cgroup in ROLES else layout.shared)
        environment = os.environ | {"PWD": os.getcwd()} | ({} if host == SITE else {"PATH": PATH})
        if user:
            environment |= launch.become_user(user, host)
        if cgroup not in ROLES:
            linux.signal_when_parent_dies(signal.SIGKILL)
            # Start a session, as ssh does. CRIU cannot dump a session whose leader is outside the host.
            if not on_terminal:
                os.setsid()
        elif os.fork():  # The host's init adopts the daemon.
            os._exit(0)
        else:
            os.setsid()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        launch.execute(command, environment, host)

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*launch.FORWARDED_SIGNALS, signal.SIGCHLD})
    child = os.fork()
    if not child:
        launch.exit_on_error(become_command)
    os.closerange(0, os.sysconf("SC_OPEN_MAX"))  # Otherwise a stream that the command closes would stay open.
    os._exit(_wait_and_forward_signals(child, on_terminal))


def _wait_and_forward_signals(child: int, on_terminal: bool) -> int:
    is_leader = os.getsid(0) == os.getpid()
    while True:
        received = signal.sigwaitinfo({*launch.FORWARDED_SIGNALS, signal.SIGCHLD})
        if received.si_signo == signal.SIGCHLD:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                return launch.exit_code(status)
        # A terminal's signals have already reached the whole process group, except SIGHUP, which goes to the leader.
        elif received.si_code != _SI_KERNEL or not on_terminal or (received.si_signo == signal.SIGHUP and is_leader):
            os.kill(child, received.si_signo)


if __name__ == "__main__":
    launch.exit_on_error(lambda: run(Layout(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4], sys.argv[5:]))
