"""The progress bar of `sojourn map`, on standard error."""

import os
import time
from collections import deque

from sojourn.text import format_duration

_REDRAW_SECONDS, _REPORT_SECONDS = 0.1, 5.0  # the interval between updates on a terminal, and in a file
_WINDOW_SECONDS, _WINDOW_PACKETS = 30.0, 50  # The estimate looks back at least as far as both of these.
_BAR_COLUMNS, _FILE_COLUMNS = 20, 200


class RemainingTime:
    """Estimates the remaining time from the recent rate only, because a pool grows and shrinks."""

    def __init__(self, now: float) -> None:
        self._points = deque([(now, 0)])

    def record(self, done: int, now: float) -> None:
        points = self._points
        if done > points[-1][1]:
            points.append((now, done))
        while len(points) > 2 and now - points[1][0] > _WINDOW_SECONDS and done - points[1][1] > _WINDOW_PACKETS:
            points.popleft()

    def seconds_for(self, left: int, now: float) -> float | None:
        (began, before), (last, done) = self._points[0], self._points[-1]
        if done == before:
            return None
        seconds_each = (last - began) / (done - before)
        return max(left * seconds_each - (now - last), (left - 1) * (now - began) / (done - before), 0.0)


class ProgressLine:
    """Draws the progress bar below the output on a terminal, or writes it as whole lines to a file."""

    def __init__(self) -> None:
        from rich import console, live

        out = console.Console(stderr=True, force_terminal=os.isatty(2), width=None if os.isatty(2) else _FILE_COLUMNS)
        self._live = live.Live(console=out, auto_refresh=False, transient=True, redirect_stderr=False)
        self._estimate, self._drawn_at, self._is_midline = RemainingTime(time.monotonic()), 0.0, False

    def erase_before(self, data: bytes) -> None:
        """Erase the bar before `data` is written to the terminal."""
        self._live.stop()
        self._is_midline = not data.endswith(b"\n")

    def show(
        self, done: int, replayed: int, failed: int, total: int | None, workers: int, *, last: bool = False
    ) -> None:
        """Update the bar. The `replayed` results, which come from an earlier run, do not count towards the rate."""
        from rich import progress_bar, table

        now, console = time.monotonic(), self._live.console
        if not last and now - self._drawn_at < (_REDRAW_SECONDS if console.is_interactive else _REPORT_SECONDS):
            return
        self._drawn_at = now
        self._estimate.record(done - replayed, now)
        words = [f"{done} done" if total is None else f"{done}/{total}", *[f"{failed} failed"] * bool(failed)]
        words += [] if last else [f"{workers} worker{'s' * (workers != 1)}"]
        if total and done < total and (seconds := self._estimate.seconds_for(total - done, now)) is not None:
            words.append(f"about {format_duration(max(seconds, 1))} left")
        line, text = table.Table.grid(padding=(0, 1)), ", ".join(words)
        bar = [progress_bar.ProgressBar(total, done, _BAR_COLUMNS)] if total else []
        line.add_row(*bar, f"{100 * done // total:3}% {text}" if total else text)
        line.columns[-1].no_wrap = True
        if not console.is_interactive or (last and not self._is_midline):
            self._live.stop()
            console.print(line)
        elif not self._is_midline:  # The bar would wipe out the output's unfinished line.
            self._live.start()
            console.show_cursor()  # Live hides the cursor, which would stay hidden if a signal ended the command.
            self._live.update(line, refresh=True)
