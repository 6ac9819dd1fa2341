"""Parses the hours in which a host is closed, and computes when the host next closes and opens."""

import re
from collections.abc import Iterable, Iterator
from datetime import date, datetime, time, timedelta
from math import inf
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

MAX_WINDOWS, MAX_LENGTH = 64, 200
_DAY = 86400
_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAY_SETS = {
    "m-f": range(5),
    "weekday": range(5),
    "workday": range(5),
    "weekend": range(5, 7),
    "daily": range(7),
    "always": range(7),
}
_CLOCK = r"(?:noon|midnight|\d{4}|\d{1,2}(?:[:.h]\d\d(?::\d\d)?|h)?(?: ?[ap]m)?)"
_EXAMPLE = 'write it like "Mon-Fri 08:00-18:00"'


class ClosedWindow(NamedTuple):
    """One weekly period in which a host is closed. Its times are wall-clock times, and follow daylight saving."""

    weekday: int  # Monday is 0.
    start_seconds: int
    end_seconds: int  # This counts from the same midnight as `start_seconds`, so it can exceed a day.
    zone: ZoneInfo | None


def parse_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo("UTC" if name.strip().upper() in ("UTC", "GMT") else name.strip())
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"there is no time zone {name!r}; write it like Europe/Berlin") from None


def parse(texts: Iterable[str], zone: str | None = None) -> list[ClosedWindow]:
    """Parse the entries of `closed`. An entry's own time zone comes first, then `zone`, and then the host's zone."""
    windows: list[ClosedWindow] = []
    for count, text in enumerate(texts):
        if count >= MAX_WINDOWS or len(text) > MAX_LENGTH:
            raise ValueError(f"closed takes at most {MAX_WINDOWS} entries of {MAX_LENGTH} characters")
        try:
            for part in text.rstrip().removesuffix(";").split(";"):
                windows += _parse_windows(part, zone)
        except ValueError as error:
            raise ValueError(f"closed: in {text!r}, {error}") from None
    return windows


def next_closing(windows: Iterable[ClosedWindow], now: float) -> tuple[float, float]:
    """Return the Unix times at which the current closure, or else the next one, begins and ends.

    Windows that touch or overlap form one closure. Infinity means never.
    """
    spans = sorted(span for window in windows for span in _spans(window, now) if span[1] > now)
    start, end = spans[0] if spans else (inf, inf)
    for later_start, later_end in spans:
        end = max(end, later_end) if later_start <= end else end
    return start, inf if end - now > 8 * _DAY and start <= now else end


def _spans(window: ClosedWindow, now: float) -> Iterator[tuple[float, float]]:
    """Yield the start and end of the window's occurrences in the weeks around `now`."""
    today = datetime.fromtimestamp(now, window.zone).date()
    for week in range(-2, 3):
        day = today + timedelta(days=(window.weekday - today.weekday()) % 7 + 7 * week)
        # A time that daylight saving skips or repeats has two readings. The host is closed under either reading.
        start = min(_timestamps(day, window.start_seconds, window.zone))
        yield start, max(_timestamps(day, window.end_seconds, window.zone))


def _timestamps(day: date, seconds: int, zone: ZoneInfo | None) -> list[float]:
    wall = datetime.combine(day, time(), zone) + timedelta(seconds=seconds)
    return [wall.replace(fold=fold).timestamp() for fold in (0, 1)]


def _parse_windows(text: str, zone_name: str | None) -> list[ClosedWindow]:
    """Parse one part of an entry: take off its time zone, normalise its spelling, and split it into windows."""
    named = re.search(r"(?<!\S)\(?((?i:UTC|GMT)|[A-Z][A-Za-z_]+(?:/[A-Za-z][\w+-]*)+)\)?\s*\Z", text)
    if named and _day(named[1].partition("/")[0].lower()) is None:  # "Sat/Sun" is not a zone.
        text, zone_name = text[: named.start()], named[1]
    zone = parse_zone(zone_name) if zone_name else None
    text = re.sub(r"\b([ap])\.m\.?", r"\1m", " ".join(text.lower().split()))
    text = re.sub(r"every ?day|\A24[/x]7\Z", "daily", text)
    text = re.sub(r" ?(?:[-\u2010-\u2015\u2212]+|\.\.|\b(?:to|until|till|through|thru)\b) ?", "-", text)
    text = re.sub(r"(?:\band\b|[&+/])", ",", re.sub(r"\b(?:from|on|all day)\b", "", text)).strip()
    if times_first := re.fullmatch(rf"({_CLOCK}-{_CLOCK}(?: ?, ?{_CLOCK}-{_CLOCK})*)[ ,]+([a-z][a-z .,-]*)", text):
        text = f"{times_first[2]} {times_first[1]}"
    parts = [""]
    for piece in text.split(","):  # A day that follows a time begins another window.
        if re.search(_CLOCK, parts[-1]) and not re.match(rf" ?(?:{_CLOCK}|\Z)", piece):
            parts.append("")
        parts[-1] += f",{piece}"
    return [window for part in parts for window in _parse_window(" ".join(part.strip(" ,").split()), zone)]


def _parse_window(text: str, zone: ZoneInfo | None) -> list[ClosedWindow]:
    """Parse either days with their ranges of times, or one span across days like "fri 18:00-mon 08:00"."""
    if across := re.fullmatch(rf"([a-z]+)\.? ({_CLOCK})-([a-z]+)\.? ({_CLOCK})", text):
        first, last = _day(across[1]), _day(across[3])
        if first is None or last is None:
            raise ValueError(f"{across[1] if first is None else across[3]!r} is not a single day; {_EXAMPLE}")
        start, end = _clock(across[2]), (last - first) % 7 * _DAY + _clock(across[4], ends=True)
        return [ClosedWindow(first, start, end if end > start else end + 7 * _DAY, zone)]
    days, times = re.split(r"(?=\d|noon|midnight|\Z)", text, maxsplit=1)
    if not (days := days.strip(" ,:")) and not times:
        raise ValueError(f"there is neither a day nor a time; {_EXAMPLE}")
    ranges = [_parse_range(part.strip()) for part in times.split(",")] if times else [(0, _DAY)]
    return [ClosedWindow(day, start, end, zone) for day in _weekdays(days or "daily") for start, end in ranges]


def _day(word: str) -> int | None:
    word = word.rstrip(".")
    found = [n for n, name in enumerate(_DAYS) if len(word) > 1 and (name.startswith(word) or word == f"{name}s")]
    return found[0] if found else {"weds": 2}.get(word)


def _weekdays(text: str) -> list[int]:
    days: set[int] = set()
    for word in filter(None, re.split(r"[ ,]+", text)):
        ends = [day for part in word.split("-") if (day := _day(part)) is not None]
        if (name := word.removesuffix("s") if word != "always" else word) in _DAY_SETS:
            days.update(_DAY_SETS[name])
        elif len(ends) == word.count("-") + 1 <= 2:
            days.update((ends[0] + step) % 7 for step in range((ends[-1] - ends[0]) % 7 + 1))
        else:
            raise ValueError(f"{word!r} is not a day or a range of days; {_EXAMPLE}")
    return sorted(days)


def _parse_range(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(f"({_CLOCK})-({_CLOCK})", text)):
        raise ValueError(f"{text!r} is not a range of times; {_EXAMPLE}")
    first, last = match.groups()
    start, end = _clock(first), _clock(last, ends=True)
    plain = [not re.search(r"[ap]m|noon|midnight|\A0|\A\d{4}", one) for one in (first, last)]
    # People mean office hours by 9-5 and 1-5pm, but read literally they cover much of the night. Refuse to guess.
    early_end = plain[1] and end < start < end + _DAY / 2 and (start < 13 * 3600 or "pm" in first)
    if early_end or (plain[0] and "pm" in last and start + _DAY / 2 < end):
        raise ValueError(f"{text!r} can be read in two ways; use the 24-hour clock, or am and pm on both")
    if start == end:
        raise ValueError(f"{text!r} ends when it begins; for a whole day, name the day alone")
    return start, end if end > start else end + _DAY


def _clock(text: str, *, ends: bool = False) -> int:
    """Return a time of day in seconds since midnight. If the time `ends` a range, midnight is the day's end."""
    digits = {"noon": "12", "midnight": "0"}.get(text, text)
    numbers = [digits[:2], digits[2:]] if re.fullmatch(r"\d{4}", digits) else re.findall(r"\d+", digits)
    hour, minute, second = (*map(int, numbers), 0, 0)[:3]
    half = text[-2:] if text[-2:] in ("am", "pm") else None
    seconds = ((hour % 12 + 12 * (half == "pm") if half else hour) * 60 + minute) * 60 + second
    if max(minute, second) > 59 or (half and not 1 <= hour <= 12) or seconds > _DAY - (not ends):
        raise ValueError(f"there is no time {text!r}")
    return _DAY if ends and not seconds else seconds
