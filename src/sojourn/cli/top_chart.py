"""The chart in `sojourn top`: the pool's load over time, with the moves marked below it."""

from bisect import bisect_right
from collections.abc import Iterable

from rich.text import Text

from sojourn.feeds.history import STEP_SECONDS, Loads
from sojourn.feeds.records import FeedMove
from sojourn.model.moves import MoveOutcome
from sojourn.text import format_duration

OWNER_COLOUR, TASKS_COLOUR = "yellow", "cyan"
_ROWS, _MARGIN = 3, 7
_EIGHTHS = " ▁▂▃▄▅▆▇█"


def load_chart(loads: Loads, moves: Iterable[FeedMove], width: int) -> list[Text]:
    """Return the chart's lines. Each column is one step of the history, with the newest on the right."""
    if not loads.times or (columns := width - _MARGIN) < 1:
        return []
    began, pool = loads.times[-1] - (columns - 1) * STEP_SECONDS, loads.pool
    points = [bisect_right(loads.times, began + (column + 0.5) * STEP_SECONDS) - 1 for column in range(columns)]
    figures = [(pool.load[at] or 0, pool.owner_load[at] or 0) if at >= 0 else (0, 0) for at in points]
    top = max(pool.cpus[-1] or 0, *(load for load, _ in figures)) or 1
    lines = [Text(), Text(f"LOAD OF THE POOL, LAST {format_duration(columns * STEP_SECONDS)}; ▲ A MOVE", "dim")]
    for row in reversed(range(_ROWS)):
        lines.append(line := Text())
        line.append((f"{top:.4g}" if row == _ROWS - 1 else "" if row else "0").rjust(_MARGIN - 1) + " ", "dim")
        for load, owner_load in figures:
            filled, owned = (min(max(figure / top * _ROWS - row, 0), 1) for figure in (load, owner_load))
            line.append(_EIGHTHS[round(8 * filled)], OWNER_COLOUR if owned > filled / 2 else TASKS_COLOUR)
    made = (move for move in moves if move.outcome is MoveOutcome.MOVED)
    marked = {min(round((move.started_at - began) / STEP_SECONDS), columns - 1) for move in made}
    lines.append(Text(" " * _MARGIN + "".join("▲" if column in marked else "─" for column in range(columns))))
    for line in lines:
        line.no_wrap, line.overflow = True, "crop"
    return lines
