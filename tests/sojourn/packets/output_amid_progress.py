"""Writes output between updates of the progress bar, and then exits without cleaning up. test_progress.py runs it."""

import os

from sojourn.packets import progress

progress._REDRAW_SECONDS = 0
bar = progress.ProgressLine()
for done, data in enumerate([b"one\n", b"tw", b"o\n"]):
    bar.show(done, 0, 0, 4, 1)
    bar.erase_before(data)
    os.write(1, data)
bar.show(3, 0, 0, 4, 1)
os._exit(0)
