"""The configuration file, as people type and save it."""

import pytest
from msgspec.structs import astuple, replace

from sojourn.config import paths, schema
from sojourn.errors import SojournError
from sojourn.model.hosts import HostSettings
from sojourn.model.moves import MoveMode
from sojourn.text import GIB, MIB

SAMPLE = """\
# Café lab
[balance]
automatic = false

[jobs]
vacate_time = "10m"
keep_time = 3600
output_limit = "1.5GiB"

[hosts."lab-*"]
memory_reserve = "512M"

[hosts."lab-9"]
memory_reserve = 0

[hosts."*"]
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sojourn.toml"


def load_error(path):
    """Return the message with which loading the file fails."""
    with pytest.raises(SojournError) as caught:
        schema.load(path)
    assert caught.value.exit_code == 2
    assert str(path) in str(caught.value)
    assert str(caught.value).isprintable()
    return str(caught.value)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]
)
def test_the_file_reads_the_same_however_it_was_saved(path, mark, encoding, newline):
    path.write_bytes((mark + SAMPLE.replace("\n", newline)).encode(encoding))
    loaded = schema.load(path)
    assert not loaded.balance.automatic
    assert (loaded.jobs.vacate_time, loaded.jobs.keep_time, loaded.jobs.output_limit) == (600, 3600, 1.5 * GIB)


def test_the_last_matching_table_that_sets_a_key_wins(path):
    path.write_text(SAMPLE)
    reserves = [schema.load(path).memory_reserve_bytes(host) for host in ("lab-1", "lab-9", "office")]
    assert reserves == [512 * MIB, 0, schema.DEFAULT_MEMORY_RESERVE_BYTES]


def test_only_the_default_file_may_be_missing(path, monkeypatch):
    monkeypatch.setattr(paths, "CONFIG_FILE", path)
    assert schema.load() == schema.Config()
    assert "No such file" in load_error(path)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[balance]\nautomatc = true", "no key balance.automatc. Did you mean balance.automatic?"),
        ('[balancer.etcd]\nuser = "sojourn"', "user and password_file go together"),
        ('[balancer]\nstore = "ETCD"', "balancer.store: 'ETCD' is not 'etcd' or 'sqlite'"),
        ('[moves]\nmode = "precopy"', "moves.mode: 'precopy' is not 'auto' or 'stop' or 'pre-copy'"),
        ("[Jobs]", "no key Jobs. Did you mean jobs?"),
        ("automatic = true", "no key automatic. Did you mean balance.automatic?"),
        ('[hosts."a*"]\nmemory-reserve = 0', 'Did you mean hosts."a*".memory_reserve?'),
        ("[balance]\ncolour = 1", "no key balance.colour. balance takes automatic"),
        ('[balance]\n"a\\u001b[2J" = 1', 'no key balance."a\\x1b[2J"'),
        ('[balance]\nautomatic = "no"', "balance.automatic: expected true or false, got text in quotes"),
        ('[jobs]\nvacate_time = "soon"', "jobs.vacate_time: 'soon' is not a duration"),
        ("[jobs]\nvacate_time = -1", "jobs.vacate_time: '-1' is not a duration"),
        ("[jobs]\nvacate_time = true", "is not a duration"),
        ('[jobs]\noutput_limit = "1M"', "output_limit must be at least 4MiB"),
        ('[jobs]\nkeep_time = "5s"', "keep_time must be at least 1m"),
        ("[[jobs]]", "jobs: expected a [table], got a list"),
        ('[hosts.a]\n[hosts."b*"]\nmemory_reserve = "x"', "hosts.\"b*\".memory_reserve: 'x' is not a size"),
        ("[hosts.a]\nmemory_reserve = 512", "hosts.a: memory_reserve is only 512 bytes; give it a unit"),
        ('[hosts]\nmemory_reserve = "1G"', "hosts.memory_reserve: expected a [table]"),
        ('[network]\nrange = "10.0.0.1/16"', "'10.0.0.1/16' is not an IPv4 network"),
        ('[network]\nrange = "10.0.0.0/30"', "between a /8 and a /29"),
        ('[local]\nname = "lab 1"', "'lab 1' is not a host name"),
        ('[local]\ncgroup = "../up"', "'../up' is not a cgroup's path"),
        ('[local]\nkeeper_cgroup = "sojourn/keepers"', "must not contain each other"),
        ("version = 2\n[added_later]", "version is 2, and this Sojourn reads version 1"),
        ("[jobs]\nvacate_time = 10m\n", "(at line 2, column 17). The line reads 'vacate_time = 10m'"),
        ("[balance]\nautomatic =\xa0true\n", "The line reads 'automatic =\\xa0true'"),
        ("[jobs", "is not valid TOML"),
        pytest.param("a = " + "[" * 5000, "is not valid TOML", id="deep"),
        pytest.param("#" * (4 * MIB + 1), "larger than 4 MiB", id="huge"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_key(path, text, words):
    path.write_text(text)
    assert words in load_error(path)


def test_another_encoding_is_not_guessed(path):
    path.write_bytes("[jobs]\n# Café\n".encode("latin-1"))
    assert "line 2 is not UTF-8" in load_error(path)


@pytest.mark.parametrize(("encoding", "damage"), [("utf-8", b"\xe9"), ("utf-16-le", b"\0\xdc")])
def test_damage_after_a_bom_is_named_with_its_line(path, encoding, damage):
    path.write_bytes("\ufeff[jobs]\n".encode(encoding) + damage)
    assert f"line 2 is not {encoding.upper()}" in load_error(path)


def test_the_keys_for_moves_are_read(path):
    path.write_text("[moves]\n")
    assert astuple(schema.load(path).moves) == (MoveMode.AUTO, None, None, "auto", 0.25, False)
    keys = 'mode = "pre-copy"', 'max_freeze = "200ms"', 'bandwidth = "50MiB"', 'tracker = "hashes"'
    path.write_text("\n".join(["[moves]", *keys, "least_speed = 1", "audit = true"]))
    assert astuple(schema.load(path).moves) == (MoveMode.PRE_COPY, 0.2, 50 * MIB, "hashes", 1, True)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("max_freeze = 0", "moves: max_freeze must be more than 0"),
        ('max_freeze = "short"', "moves.max_freeze: 'short' is not a duration"),
        ("bandwidth = 100", 'bandwidth is in bytes a second, and must be at least "1MiB"'),
        ('bandwidth = "1Gbit"', "moves.bandwidth: '1Gbit' is not a size"),
        ('tracker = "hash"', "moves.tracker: 'hash' is not 'auto' or 'hashes'"),
        ("least_speed = 0.04", "least_speed must be from 0.05 to 1"),
        ("least_speed = 25", "least_speed must be from 0.05 to 1"),
        ("least_speed = nan", "least_speed must be from 0.05 to 1"),
        ('audit = "yes"', "moves.audit: expected true or false"),
    ],
)
def test_a_mistake_in_the_keys_for_moves_is_named(path, line, words):
    path.write_text(f"[moves]\n{line}\n")
    assert words in load_error(path)


SHARING = """\
[balance]
dry_run = true
moves_per_host = 4
moves_per_link = 3

[jobs]
vacate_time = "10m"

[hosts."lab-*"]
closed = ["Mon-Fri 08:00-18:00", "Sat 9-12"]
timezone = "Europe/Berlin"
yield_to_owner = true
idle_time = "15 min"
owners = ["ada", "@staff"]
priority_group = "vision"
access_within = "1h"
gpus = 2
speed = 1.5

[hosts.lab-8]
closed = "Sun"
owners = "bob"
speed = 2

[hosts.lab-9]
closed = []
yield_to_owner = false
owners = ""
priority_group = ""
gpus = 0
"""
LAB = HostSettings(
    ("Mon-Fri 08:00-18:00", "Sat 9-12"), "Europe/Berlin", True, 900, ("ada", "@staff"), "vision", 3600, 2, 1.5
)


def test_the_keys_for_sharing_a_host_are_read(path):
    path.write_text(SHARING)
    loaded = schema.load(path)
    assert loaded.balance == schema.BalanceSection(automatic=True, dry_run=True, moves_per_host=4, moves_per_link=3)
    assert (loaded.host_settings("lab-1"), loaded.host_settings("office")) == (LAB, HostSettings())


def test_a_later_table_replaces_or_switches_off_single_keys(path):
    path.write_text(SHARING)
    rules = schema.load(path).host_settings
    assert rules("lab-8") == replace(LAB, closed=("Sun",), owners=("bob",), speed=2)
    assert rules("lab-9") == replace(LAB, closed=(), yield_to_owner=False, owners=(), priority_group="", gpus=0)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('closed = ["Mon-Fry"]', "hosts.\"lab-*\": closed: in 'Mon-Fry', 'mon-fry' is not a day"),
        ("closed = true", 'hosts."lab-*".closed: expected text in quotes or a list, got true or false'),
        ("closed = [8, 18]", "closed[0]: expected text in quotes, got a whole number"),
        ('timezone = "Berlin"', "there is no time zone 'Berlin'; write it like Europe/Berlin"),
        ('time_zone = "UTC"', 'Did you mean hosts."lab-*".timezone?'),
        ('yield_to_owner = "yes"', "yield_to_owner: expected true or false"),
        ("idle_time = 0", "idle_time must be at least 1s"),
        ('idle_time = "a while"', "idle_time: 'a while' is not a duration"),
        ('owners = "ada, bob"', "'ada, bob' is not the name of one user or group"),
        ('owners = ["@"]', "'@' is not the name of one user or group"),
        ('priority_group = ["vision"]', "priority_group: expected text in quotes, got a list"),
        ('priority_group = "a:b"', "'a:b' is not the name of one user or group"),
        ('allowed_groups = "staff, vision"', "'staff, vision' is not the name of one user or group"),
        ('allowed_groups = ""', "'' is not the name of one user or group"),
        ("allowed_groups = true", "allowed_groups: expected"),
        ("gpus = -1", "gpus must be from 0 to"),
        ("gpus = 1.5", "gpus: expected a whole number"),
        ("speed = 0", "speed must be from"),
        ("speed = nan", "speed must be from"),
        ("[balance]\nmoves_per_host = 0", "moves_per_host and moves_per_link must be from 1 to 16"),
        ("[balance]\nmoves_per_link = 17", "moves_per_host and moves_per_link must be from 1 to 16"),
        ("[balance]\ndry-run = true", "Did you mean balance.dry_run?"),
    ],
)
def test_a_mistake_in_the_keys_for_sharing_is_named(path, line, words):
    path.write_text(f'[hosts."lab-*"]\n{line}\n')
    assert words in load_error(path)


@pytest.mark.parametrize(
    ("value", "groups"),
    [('"vision"', ("vision",)), ('["@vision", 700, "domain users"]', ("vision", "700", "domain users")), ("[]", ())],
)
def test_allowed_groups_may_be_written_in_any_usual_way(path, value, groups):
    path.write_text(f'[hosts."*"]\nallowed_groups = "staff"\n[hosts.a]\nallowed_groups = {value}\n')
    assert [schema.load(path).host_settings(host).allowed_groups for host in "ab"] == [groups, ("staff",)]


def test_a_priority_group_may_be_written_as_in_owners(path):
    path.write_text('[hosts.a]\npriority_group = "@vision"\n')
    assert schema.load(path).host_settings("a").priority_group == "vision"


@pytest.mark.parametrize(
    "tables",
    [
        '[hosts."lab-*"]\npriority_group = "vision"\naccess_within = {}',
        '[hosts."*"]\npriority_group = "vision"\n[hosts."lab-*"]\naccess_within = {}',
        '[hosts."lab-*"]\naccess_within = {}\n[hosts.lab-1]\npriority_group = "vision"',
        '[hosts."*"]\npriority_group = "vision"\naccess_within = "1h"\n[hosts."lab-*"]\naccess_within = {}',
    ],
)
def test_a_guarantee_that_leaves_no_room_for_the_vacate_time_is_refused(path, tables):
    least = 600 + schema.ACCESS_MARGIN_SECONDS
    path.write_text('[jobs]\nvacate_time = "10m"\n' + tables.format(least))
    assert schema.load(path).host_settings("lab-1").access_within == least
    path.write_text('[jobs]\nvacate_time = "10m"\n' + tables.format(least - 1))
    assert "access_within of hosts.'lab-*' cannot be kept" in load_error(path)
    assert f"Give it at least {least:g}s, or shorten the vacate time" in load_error(path)


def test_a_guarantee_is_also_held_against_the_default_vacate_time(path):
    path.write_text('[hosts.a]\npriority_group = "vision"\naccess_within = "30s"\n')
    assert "jobs.vacate_time, 30s" in load_error(path)
