"""Tests the progress bar, and the estimate of the remaining time."""

import os
import sys
from pathlib import Path

import pexpect
import pyte
import pytest

from sojourn.packets.progress import ProgressLine, RemainingTime

PROGRAM = Path(__file__).with_name("output_amid_progress.py")


@pytest.mark.parametrize("columns", [80, 30])
def test_the_bar_keeps_to_one_line_below_the_output_and_a_sudden_end_leaves_the_cursor_visible(columns):
    environment = {"TERM": "xterm", "LC_ALL": "C.UTF-8", "PATH": os.defpath}
    child = pexpect.spawn(sys.executable, [str(PROGRAM)], env=environment, dimensions=(24, columns))
    screen = pyte.Screen(columns, 24)
    pyte.ByteStream(screen).feed(child.read())
    *output, bar = filter(None, map(str.strip, screen.display))
    assert output == ["one", "two"]
    assert "75% 3/4, 1 worker" in bar
    assert not screen.cursor.hidden


def test_a_file_gets_whole_lines_without_control_codes(capfd, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    bar = ProgressLine()
    bar.show(1, 0, 0, None, 2)
    bar.show(2, 0, 1, 2, 2, last=True)
    assert capfd.readouterr().err == f"1 done, 2 workers\n{'━' * 20} 100% 2/2, 1 failed\n"


def test_the_estimate_follows_a_pool_that_has_grown():
    estimate = RemainingTime(0)
    assert estimate.seconds_for(1000, 5) is None
    for second in range(1, 101):
        estimate.record(2 * second, second)
    assert estimate.seconds_for(1000, 100) == pytest.approx(500)
    for second in range(1, 41):
        estimate.record(200 + 10 * second, 100 + second)
    assert estimate.seconds_for(1000, 140) == pytest.approx(100)


def test_the_estimate_grows_while_nothing_finishes():
    estimate = RemainingTime(0)
    estimate.record(10, 10)
    assert estimate.seconds_for(100, 10) == 100
    assert estimate.seconds_for(100, 100) > 900
