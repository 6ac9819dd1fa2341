"""The readiness and watchdog messages that a daemon sends to systemd."""

import asyncio
import os
import signal
import socket
import subprocess
import sys

from sojourn.daemon import systemd


async def hang_when_told():
    """Act as a daemon whose event loop hangs after the first line of input."""
    systemd.take_variables()
    systemd.report_ready()
    watchdog = asyncio.create_task(systemd.ping_watchdog())
    await asyncio.to_thread(input)
    print("NOTIFY_SOCKET" in os.environ, flush=True)
    input()
    await watchdog


def test_a_daemon_pings_while_it_runs_and_the_watchdogs_signal_shows_where_it_hangs(tmp_path):
    environment = os.environ | {"NOTIFY_SOCKET": str(tmp_path / "notify"), "WATCHDOG_USEC": "200000"}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(environment["NOTIFY_SOCKET"])
        manager.settimeout(60)
        with subprocess.Popen([sys.executable, __file__], env=environment, bufsize=0, **pipes) as daemon:
            assert [manager.recv(100) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
            daemon.stdin.write(b"\n")
            assert daemon.stdout.readline() == b"False\n"
            daemon.send_signal(signal.SIGUSR2)
            assert daemon.wait(60) == -signal.SIGUSR2
            assert b"in hang_when_told" in daemon.stderr.read()


if __name__ == "__main__":
    asyncio.run(hang_when_told())
