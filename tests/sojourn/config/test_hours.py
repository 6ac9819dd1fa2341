"""The hours in which a host is closed, as people write them and as clocks change."""

import time
from datetime import UTC, datetime
from math import inf

import pytest

from sojourn.config import hours

HOUR = 3600
WEEKDAYS, ALL = range(5), range(7)


def windows(text):
    return sorted((one.weekday, one.start_seconds / HOUR, one.end_seconds / HOUR) for one in hours.parse([text]))


def closure(texts, now, zone="UTC"):
    """Return the start and end of the current or next closure. All times are in UTC."""
    moment = datetime.fromisoformat(now).replace(tzinfo=UTC).timestamp()
    return tuple(
        "never" if end == inf else datetime.fromtimestamp(end, UTC).strftime("%Y-%m-%d %H:%M")
        for end in hours.next_closing(hours.parse(texts, zone), moment)
    )


@pytest.mark.parametrize(
    "text",
    [
        "Mon-Fri 08:00-18:00",
        "mon\u2013fri 8am-6pm",
        "MON - FRI 8:00 \u2014 18:00",
        "Monday to Friday, 8 a.m. to 6 p.m.",
        "Monday through Friday from 8:00 AM until 6:00 PM",
        "Mo-Fr 08:00-18:00",
        "Mon.-Fri. 8.00-18.00",
        "Mon..Fri 08:00:00-18:00:00",
        "Mon-Fri: 0800-1800",
        "Mon,Tue,Wed,Thu,Fri 8-18",
        "Mon, Tues, Weds, Thurs and Fri 8h-18h",
        "Mon-Wed/Thu-Fri 8h00-18h00",
        "weekdays 8-18",
        "on weekdays 8-6pm",
        "  Mon-Fri\t08:00-18:00; ",
        "Mon-Fri\xa08:00\u202fAM\u2009\u2013\u20096:00\u202fPM",
        "08:00-18:00 Mon-Fri",
        "8am-6pm on weekdays",
        "M-F 8-18",
    ],
)
def test_office_hours_in_their_usual_spellings(text):
    assert windows(text) == [(day, 8, 18) for day in WEEKDAYS]


@pytest.mark.parametrize(
    ("text", "days", "start", "end"),
    [
        ("Sat,Sun", [5, 6], 0, 24),
        ("Sat/Sun", [5, 6], 0, 24),
        ("Saturdays & Sundays all day", [5, 6], 0, 24),
        ("weekends", [5, 6], 0, 24),
        ("Fri-Mon", [0, 4, 5, 6], 0, 24),
        ("always", ALL, 0, 24),
        ("24/7", ALL, 0, 24),
        ("weekdays 9-17", WEEKDAYS, 9, 17),
        ("22:00-06:00", ALL, 22, 30),
        ("every day 10pm-6am", ALL, 22, 30),
        ("Tue 18:00-24:00", [1], 18, 24),
        ("Tue 18:00-00:00", [1], 18, 24),
        ("Tue 00:00-24:00", [1], 0, 24),
        ("Tue noon-midnight", [1], 12, 24),
        ("Tue 12am-12pm", [1], 0, 12),
        ("Tue 12:30pm-1:15pm", [1], 12.5, 13.25),
        ("Tue 09:00-05:00", [1], 9, 29),
        ("Tue 17:00-9:00", [1], 17, 33),
        ("Tue 10pm-6", [1], 22, 30),
        ("Fri 18:00 - Mon 08:00", [4], 18, 80),
        ("Mon 18:00 - Mon 08:00", [0], 18, 176),
    ],
)
def test_days_and_times(text, days, start, end):
    assert windows(text) == [(day, start, end) for day in days]


@pytest.mark.parametrize("text", ["Mon 8-12, 13-17; Sat 9-12", "Mon 8-12 and 13-17, Sat 9-12"])
def test_one_entry_may_hold_several_windows(text):
    assert windows(text) == [(0, 8, 12), (0, 13, 17), (5, 9, 12)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "there is neither a day nor a time"),
        ("Mon-Fry 8-18", "'mon-fry' is not a day or a range of days; write it like"),
        ("Mon-Wed-Fri", "'mon-wed-fri' is not a day"),
        ("T 8-18", "'t' is not a day"),
        ("weekdays except Fri", "'except' is not a day"),
        ("Mon 8", "'8' is not a range of times; write it like"),
        ("Mon 8:00-", "is not a range of times"),
        ("2026-12-24", "is not a range of times"),
        ("Mon 8-25", "there is no time '25'"),
        ("Mon 8:60-9:00", "there is no time '8:60'"),
        ("Mon 24:00-06:00", "there is no time '24:00'"),
        ("Mon 8:00-24:30", "there is no time '24:30'"),
        ("Mon 8am-18pm", "there is no time '18pm'"),
        ("Mon 8-8", "ends when it begins"),
        ("Mon 9-5", "can be read in two ways"),
        ("Mon 9:00-5:30", "can be read in two ways"),
        ("Mon 1-5pm", "can be read in two ways"),
        ("Mon 9am-5", "can be read in two ways"),
        ("Mon noon-5", "can be read in two ways"),
        ("Mon 6pm-11", "can be read in two ways"),
        ("weekdays 8:00 - Mon 9:00", "'weekdays' is not a single day"),
        ("Mon 8-18 Europe/Berln", "there is no time zone 'Europe/Berln'"),
        ("Mon 8-18 CET", "'8-18 cet' is not a range of times"),
    ],
)
def test_a_mistake_is_named_with_its_entry(text, words):
    with pytest.raises(ValueError, match=r"\Aclosed: in ") as caught:
        hours.parse(["Sun", text])
    assert repr(text) in str(caught.value)
    assert words in str(caught.value)


@pytest.mark.parametrize("texts", [["Mon"] * (hours.MAX_WINDOWS + 1), ["Mon," * hours.MAX_LENGTH]], ids=len)
def test_too_many_or_too_long_entries_are_refused(texts):
    with pytest.raises(ValueError, match="closed takes at most"):
        hours.parse(texts)


@pytest.mark.parametrize("name", ["Mars/Olympus", "Europe", "", "../etc/passwd", "/etc/localtime", "a\0b"])
def test_an_invalid_time_zone_is_refused(name):
    with pytest.raises(ValueError, match="there is no time zone"):
        hours.parse_zone(name)


# 2026-06-01 is a Monday.
@pytest.mark.parametrize(
    ("texts", "now", "start", "end"),
    [
        (["Mon-Fri 8-18"], "06-01 07:59", "06-01 08:00", "06-01 18:00"),
        (["Mon-Fri 8-18"], "06-01 17:59", "06-01 08:00", "06-01 18:00"),
        (["Mon-Fri 8-18"], "06-01 18:00", "06-02 08:00", "06-02 18:00"),
        (["Mon-Fri 8-18"], "06-05 18:00", "06-08 08:00", "06-08 18:00"),
        (["Sun 22:00-06:00"], "06-01 05:00", "05-31 22:00", "06-01 06:00"),
        (["Mon 22:00-06:00"], "06-01 05:00", "06-01 22:00", "06-02 06:00"),
        (["Fri-Mon"], "06-03 12:00", "06-05 00:00", "06-09 00:00"),
        (["Mon 8-12", "Mon 11-14"], "06-01 07:00", "06-01 08:00", "06-01 14:00"),
        (["Mon 12-14", "Mon 8-12"], "06-01 07:00", "06-01 08:00", "06-01 14:00"),
        (["Mon 8-18", "Mon 9-10"], "06-01 07:00", "06-01 08:00", "06-01 18:00"),
        (["Mon 8-12", "Mon 12:01-14"], "06-01 07:00", "06-01 08:00", "06-01 12:00"),
        (["Fri 18:00-24:00", "Sat,Sun", "Mon 0-8"], "06-01 09:00", "06-05 18:00", "06-08 08:00"),
        (["Mon 18:00 - Mon 08:00"], "06-01 19:00", "06-01 18:00", "06-08 08:00"),
    ],
)
def test_the_current_or_next_closure_is_found(texts, now, start, end):
    assert closure(texts, f"2026-{now}") == (f"2026-{start}", f"2026-{end}")


def test_a_host_may_never_close_or_never_open():
    assert closure([], "2026-06-01 12:00") == ("never", "never")
    assert closure(["06:00-22:00", "22:00-06:00"], "2026-06-01 12:00") == ("2026-06-01 06:00", "never")


@pytest.mark.parametrize(
    ("text", "zone", "start"),
    [
        ("Mon 8-18", "Europe/Berlin", "2026-06-01 06:00"),
        ("Mon 8-18", "Asia/Kolkata", "2026-06-01 02:30"),
        ("Mon 8-18", "Pacific/Auckland", "2026-05-31 20:00"),
        ("Mon 8-18 America/New_York", "Europe/Berlin", "2026-06-01 12:00"),
        ("Mon 8-18 (America/Argentina/Buenos_Aires)", None, "2026-06-01 11:00"),
        ("Mon 8-18 utc", "Europe/Berlin", "2026-06-01 08:00"),
    ],
)
def test_a_zone_in_the_entry_overrides_the_zone_of_the_table(text, zone, start):
    assert closure([text], "2026-05-31 12:00", zone)[0] == start


def test_the_default_zone_is_that_of_the_host(monkeypatch):
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "Asia/Tokyo")
            time.tzset()
            assert closure(["Mon 8-18"], "2026-05-31 12:00", None) == ("2026-05-31 23:00", "2026-06-01 09:00")
    finally:
        time.tzset()


# In Berlin, 02:00 becomes 03:00 on March 29, and 03:00 becomes 02:00 on October 25. Both are at 01:00 UTC.
@pytest.mark.parametrize(
    ("text", "now", "start", "end"),
    [
        ("Mon 8-18", "03-27 12:00", "03-30 06:00", "03-30 16:00"),
        ("Mon 8-18", "10-23 12:00", "10-26 07:00", "10-26 17:00"),
        ("22:00-06:00", "03-28 12:00", "03-28 21:00", "03-29 04:00"),
        ("22:00-06:00", "10-24 12:00", "10-24 20:00", "10-25 05:00"),
        ("Sun", "03-28 12:00", "03-28 23:00", "03-29 22:00"),
        ("Sun", "10-24 12:00", "10-24 22:00", "10-25 23:00"),
        ("Sun 02:15-02:45", "03-28 12:00", "03-29 00:15", "03-29 01:45"),
        ("Sun 02:15-02:45", "10-25 01:00", "10-25 00:15", "10-25 01:45"),
    ],
)
def test_hours_follow_the_wall_clock_through_both_changes_of_daylight_saving(text, now, start, end):
    assert closure([text], f"2026-{now}", "Europe/Berlin") == (f"2026-{start}", f"2026-{end}")
