"""Tests `exec` on a guest without a guest: the relay and the agent run at the two ends of a local TCP connection."""

import os
import signal
import socket
import subprocess
import sys

import pexpect
import pytest

AGENT = """
import socket, sys
from sojourn_testbed.qemu import agent
agent.serve(socket.socket(fileno=int(sys.argv[1])).accept()[0])
"""
RELAY = """
import os, socket, sys
from sojourn_testbed.qemu import relay
port, qemu, *command = sys.argv[1:]
connection = socket.create_connection(("127.0.0.1", int(port)))
relay.run_through_agent(connection, os.pidfd_open(int(qemu)), "h1", "/", None, command)
"""


@pytest.fixture
def qemu():
    """Yield a process that stands in for QEMU."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield process


@pytest.fixture
def relay(qemu):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        agent = subprocess.Popen([sys.executable, "-c", AGENT, str(listener.fileno())], pass_fds=[listener.fileno()])
        port = listener.getsockname()[1]
    yield lambda script: [sys.executable, "-c", RELAY, str(port), str(qemu.pid), "sh", "-c", script]
    try:
        assert agent.wait(60) == 0
    finally:
        agent.kill()


def test_streams_and_status_arrive_whole(relay):
    data = os.urandom(3 << 20)
    done = subprocess.run(relay("cat; echo end >&2; exit 7"), input=data, capture_output=True, check=False)
    assert (done.stdout == data, done.stderr, done.returncode) == (True, b"end\n", 7)


def test_a_signal_overtakes_unread_input(relay):
    script = "head -c 1 >/dev/null; echo; exec sleep 600"
    with open("/dev/zero") as zeros, subprocess.Popen(relay(script), stdin=zeros, stdout=subprocess.PIPE) as command:
        command.stdout.readline()
        command.terminate()
        assert command.wait() == 128 + signal.SIGTERM


def test_a_power_cut_ends_the_wait(relay, qemu):
    with subprocess.Popen(relay("echo; exec sleep 600"), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as command:
        command.stdout.readline()
        qemu.kill()
        assert command.wait() == 128 + signal.SIGKILL


def test_a_terminal_has_its_size_and_its_keys(relay):
    program, *arguments = relay("stty size; read word; echo got $word")
    with pexpect.spawn(program, arguments, dimensions=(30, 90), timeout=60) as terminal:
        terminal.expect_exact("30 90\r\n")
        terminal.send("yex\x7fs\r")
        terminal.expect_exact("got yes\r\n")
        terminal.expect(pexpect.EOF)
