"""The progress bar, and the estimate beside it."""

import os
import sys

import pexpect
import pyte
import pytest

from sojourn.packets.progress import Bar, Estimate

OUTPUT_AMID_PROGRESS = """
import os
from sojourn.packets import progress
progress._REDRAW_SECONDS = 0
bar = progress.Bar()
for done, data in enumerate([b"one\\n", b"tw", b"o\\n"]):
    bar.show(done, 0, 0, 4, 1)
    bar.make_way(data)
    os.write(1, data)
bar.show(3, 0, 0, 4, 1)
os._exit(0)
"""


@pytest.mark.parametrize("columns", [80, 30])
def test_the_bar_keeps_to_one_line_below_the_output_and_a_sudden_end_leaves_the_cursor_visible(columns):
    environment = {"TERM": "xterm", "LC_ALL": "C.UTF-8", "PATH": os.defpath}
    child = pexpect.spawn(sys.executable, ["-c", OUTPUT_AMID_PROGRESS], env=environment, dimensions=(24, columns))
    screen = pyte.Screen(columns, 24)
    pyte.ByteStream(screen).feed(child.read())
    *output, bar = filter(None, map(str.strip, screen.display))
    assert output == ["one", "two"]
    assert "75% 3/4, 1 worker" in bar
    assert not screen.cursor.hidden


def test_a_file_gets_whole_lines_without_control_codes(capfd, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    bar = Bar()
    bar.show(1, 0, 0, None, 2)
    bar.show(2, 0, 1, 2, 2, last=True)
    assert capfd.readouterr().err == f"1 done, 2 workers\n{'━' * 20} 100% 2/2, 1 failed\n"


def test_it_follows_a_pool_that_has_grown():
    estimate = Estimate(0)
    assert estimate.seconds_for(1000, 5) is None
    for second in range(1, 101):
        estimate.note(2 * second, second)
    assert estimate.seconds_for(1000, 100) == pytest.approx(500)
    for second in range(1, 41):
        estimate.note(200 + 10 * second, 100 + second)
    assert estimate.seconds_for(1000, 140) == pytest.approx(100)


def test_it_grows_while_nothing_finishes():
    estimate = Estimate(0)
    estimate.note(10, 10)
    assert estimate.seconds_for(100, 10) == 100
    assert estimate.seconds_for(100, 100) > 900
