"""What people type or bring: quantities, signals, hours, the configuration, the members, and traces."""

import bz2
import gzip
import lzma
import math
import re
import signal

import msgspec
import pytest

from sojourn.cli.keyboard import parse_key
from sojourn.config import hours, schema
from sojourn.membership.members import Member, Members, MembersFile, Role
from sojourn.model.selectors import parse_signal
from sojourn.simulator import traces, workload
from sojourn.text import KIB, parse_duration, parse_size
from tests.parsers.dice import REFUSED, outcome, seeded

DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
WRONG_HOURS = "^closed takes at most|^closed: in .*(is not a|there is n|in two ways|ends when it begins)"
NOW = 1_711_800_000.0  # a day before Europe's clocks went forward


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("typed") / "input"


def reading(file, read):
    def parse(data):
        file.write_bytes(data.encode(errors="surrogateescape") if isinstance(data, str) else data)
        return read(file)

    return parse


@seeded(60)
def test_durations(dice):
    units = {"ms": 0.001, "s": 1, "Sec": 1, "m": 60, "minutes": 60, "h": 3600, "HR": 3600, "d": 86400, "w": 604800}
    parts = dice.some(lambda: (dice.randrange(10**6) / dice.choice((1, 100)), dice.choice(list(units))), 3, 1)
    text = "".join(f"{number}{dice.choice(('', ' '))}{unit}{dice.choice(('', ' '))}" for number, unit in parts)
    assert parse_duration(text) == pytest.approx(sum(number * units[unit] for number, unit in parts))
    for _ in range(20):
        seconds = outcome(parse_duration, dice.garbled(text), "is not a duration", ValueError)
        assert seconds is REFUSED or 0 <= seconds < math.inf


@seeded(60)
def test_sizes(dice):
    number, power = dice.randrange(10**6), dice.randrange(1, 5)
    text = f"{number}{dice.choice(('', ' '))}{dice.choice((' kmgt', ' KMGT'))[power]}{dice.choice(('', 'B', 'iB'))}"
    assert parse_size(text) == number * KIB**power
    for _ in range(20):
        size = outcome(parse_size, dice.garbled(text), "is not a size", ValueError)
        assert size is REFUSED or size >= 0


@seeded(60)
def test_signals_and_keys(dice):
    one, letter = dice.choice(sorted(signal.Signals)), dice.choice("ABZ[]\\_")
    for text in (one.name, one.name[3:].lower(), f"-{one.name[3:]}", str(one.value)):
        assert parse_signal(text) == one
        number = outcome(parse_signal, dice.garbled(dice.choice((text, "RTMIN+2", "RTMAX-1"))), "no signal", ValueError)
        assert number is REFUSED or 1 <= number <= signal.SIGRTMAX
    for text in (f"^{letter}", f"ctrl-{letter.lower()}"):
        assert parse_key(text) == bytes([ord(letter) - 64])
        key = outcome(parse_key, dice.garbled(text), "is not a control key", ValueError)
        assert key is REFUSED or key < b" "


def some_hours(dice):
    """The text, and the windows that it means."""
    first, count, zone = dice.randrange(7), dice.randint(1, 6), dice.choice((None, "UTC", "Europe/Berlin"))
    start, end = dice.sample(range(24 * 60), 2)
    length, dash = dice.choice((3, 9)), dice.choice(("-", " - ", " to ", "\N{EN DASH}"))
    names = [DAYS[(first + step) % 7][:length] for step in range(count)]
    days = ", ".join(names) if count == 1 or dice.random() < 0.5 else f"{names[0]}{dash}{names[-1]}"
    clocks = [f"{(at // 60 - 1) % 12 + 1}:{at % 60:02}{'ap'[at >= 720]}m" for at in (start, end)]
    clocks = dice.choice((clocks, [f"{at // 60:02}{at % 60:02}" for at in (start, end)]))
    span = 60 * start, 60 * end + 86400 * (end < start)
    windows = {hours.ClosedWindow((first + step) % 7, *span, zone and hours.parse_zone(zone)) for step in range(count)}
    return f"{days} {dash.join(clocks)} {zone or ''}", windows


@seeded(100)
def test_hours(dice):
    text, windows = some_hours(dice)
    assert set(hours.parse([text])) == windows
    for _ in range(15):
        typed = dice.garbled(dice.choice((text, text, "Fri 18:00-Mon 08:00; weekends", "noon-5 p.m. on weekdays")))
        if (found := outcome(hours.parse, [typed], WRONG_HOURS, ValueError)) is not REFUSED:
            assert found, typed
            assert all(0 <= one.start_seconds < one.end_seconds <= one.start_seconds + 7 * 86400 for one in found)
            start, end = hours.next_closing(found, NOW)
            assert start < end > NOW


def some_settings(dice):
    rules = {
        "closed": [some_hours(dice)[0]],
        "timezone": "Asia/Tokyo",
        "memory_reserve": f"{dice.randint(1, 999)}M",
        "owners": ["ada"],
        "allowed_groups": ["@staff", 100],
        "priority_group": "vision",
        "access_within": "2h",
        "idle_time": "5m",
        "gpus": dice.randint(0, 64),
        "speed": dice.uniform(0.5, 2),
    }
    tables = {
        "balance": {"automatic": dice.random() < 0.5, "moves_per_host": dice.randint(1, 16)},
        "balancer": {"store": "etcd", "etcd": {"endpoints": ["https://lab-01:2379", "[::1]"], "prefix": "/pool"}},
        "jobs": {"vacate_time": dice.randint(0, 600), "output_limit": "1GiB", "restart_after": "1m", "wrapper": "/w"},
        "moves": {"mode": "stop", "max_freeze": "250ms", "bandwidth": "10M", "least_speed": 0.5},
        "network": {"range": f"10.{dice.randrange(256)}.0.0/16", "mtu": 1400, "together": [["ada", "bob"]]},
        "hosts": {"lab-*": dict(dice.sample(sorted(rules.items()), 5))},
        "local": {"name": "lab-01", "cgroup": "pool/tasks"},
    }
    return {"version": 1} | tables


@seeded(60)
def test_the_configuration(file, dice):
    load, table = reading(file, schema.load), some_settings(dice)
    data = msgspec.toml.encode(table)
    found = load(dice.choice((data, data.decode().replace("\n", "\r\n").encode("utf-16"))))
    assert (found.balance, found.local) == (
        schema.BalanceSection(**table["balance"]),
        schema.LocalSection(**table["local"]),
    )
    assert (found.jobs.vacate_time, found.network.range) == (table["jobs"]["vacate_time"], table["network"]["range"])
    assert found.host_settings("lab-7").gpus == table["hosts"]["lab-*"].get("gpus")
    for _ in range(8):
        spoiled = dice.spoiled(data, msgspec.toml) if dice.random() < 0.7 else dice.garbled(data.decode())
        if (found := outcome(load, spoiled, f"^{re.escape(str(file))}")) is not REFUSED:
            rules = found.host_settings("lab-7")  # as the balancer sends them, and a host then uses them
            assert msgspec.msgpack.decode(msgspec.msgpack.encode(rules), type=type(rules)) == rules
            hours.next_closing(hours.parse(rules.closed or (), rules.timezone), NOW)


@seeded(40)
def test_the_members(file, dice):
    letters = "09azAZ.-:+=^!/*?&<>()[]{}@%$#"
    listed = tuple(
        Member(f"lab-{number}", role, "".join(dice.choices(letters, k=40)), dice.choice(("", "10.0.0.1", "a.example")))
        for number in range(dice.randint(1, 2))
        for role in Role
    )
    load, data = reading(file, Members), msgspec.toml.encode(MembersFile(member=listed))
    assert tuple(map(load(data).by_key, (member.key for member in listed))) == listed
    for _ in range(10):
        spoiled = dice.spoiled(data, msgspec.toml) if dice.random() < 0.7 else dice.garbled(data.decode())
        if (found := outcome(load, spoiled, f"^{re.escape(str(file))}")) is not REFUSED:
            assert all(len(found.find(host, Role.MIGRATOR).key) == 40 for host in found.hosts())


def as_swf(jobs, _):
    rows = (
        f"{number} {job.submit_seconds} 0 {job.cpu_seconds} {job.tasks} -1 {job.memory_bytes // KIB} -1 -1 -1 1 7"
        for number, job in enumerate(jobs)
    )
    return "; MaxProcs: 64\n" + "".join(f"{row}{' -1' * 6}\n" for row in rows)


def as_csv(jobs, dice):
    delimiter, dated = dice.choice(",;\t|"), dice.random() < 0.5
    rows = [("submit", "cpu_seconds", "host", "tasks", "memory")]
    for job in jobs:
        submit = f"2024-03-01 14:30:{job.submit_seconds:02}+01:00" if dated else job.submit_seconds
        rows.append(
            (
                submit,
                dice.choice(("{}", "{}s", "0:00:{:02}")).format(job.cpu_seconds),
                "a",
                job.tasks,
                f"{job.memory_bytes // KIB}K",
            )
        )
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize("write", [as_swf, as_csv])
@seeded(50)
def test_traces(file, write, dice):
    submits = [0, *sorted(dice.some(lambda: dice.randrange(60)))]
    jobs = tuple(
        workload.Job(at, dice.randint(1, 59), 0, dice.randint(1, 9), KIB * dice.randint(1, 999)) for at in submits
    )
    read, text = reading(file, traces.read), write(jobs, dice)
    packers = (
        bytes,
        lambda data: gzip.compress(data, mtime=0),
        bz2.compress,
        lambda data: lzma.compress(data, preset=0),
    )
    data = dice.choice(packers)(text.encode(dice.choice(("utf-8", "utf-8-sig", "utf-16"))))
    assert read(data).jobs == jobs
    for _ in range(15):
        spoiled = dice.damaged(data) if dice.random() < 0.3 else dice.garbled(text)
        if (trace := outcome(read, spoiled, f"^{re.escape(str(file))}")) is not REFUSED:
            for job in trace.jobs:
                assert 0 <= job.submit_seconds <= 2 * workload.MAX_SECONDS
                assert 0 < job.cpu_seconds <= workload.MAX_SECONDS
                assert 1 <= job.tasks <= workload.MAX_JOB_TASKS
