"""Tests what the demo writes into a pipe."""

from sojourn.model.hosts import HostInfo, HostState
from sojourn_testbed.demo.view import View
from sojourn_testbed.demo.workload_run import ClusterState


def test_a_pipe_gets_plain_lines_whatever_the_environment_says(monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    state = ClusterState((HostInfo("h1", HostState.UP),), (), ())
    with View() as view:
        view.say("The owner comes back.", "bold red")
        view.show(state, state)
    written = capsys.readouterr().out
    assert "\x1b" not in written
    assert "h1: 0 running" in written
