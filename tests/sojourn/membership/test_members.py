"""The members file, the roster file, and a daemon's own key."""

import msgspec
import pytest
from msgspec.structs import replace

from sojourn.errors import ErrorKind, SojournError
from sojourn.membership.members import Identity, Member, Members, MembersFile, Role
from sojourn.model.hosts import JoinedHost, Roster

BALANCER = Member("h1", Role.BALANCER, "b" * 40)
MIGRATOR = Member("h2", Role.MIGRATOR, "g" * 40, "127.0.0.1")
MONITOR = Member("h3", Role.MONITOR, "n" * 40)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "members.toml"
    path.write_bytes(msgspec.toml.encode(MembersFile(member=(BALANCER, MIGRATOR, MONITOR))))
    return path


def test_members_are_found_by_key_and_by_host_and_role(path):
    members = Members(path)
    assert (members.by_key(MONITOR.key), members.by_key("x" * 40)) == (MONITOR, None)
    assert (members.find("h2", Role.MIGRATOR), members.balancers(), members.hosts()) == (MIGRATOR, [BALANCER], ["h2"])
    with pytest.raises(SojournError, match="lists no migrator on h3") as caught:
        members.find("h3", Role.MIGRATOR)
    assert caught.value.kind is ErrorKind.UNREACHABLE


def test_a_change_takes_effect_at_once(path):
    members = Members(path)
    path.write_bytes(msgspec.toml.encode(MembersFile(member=(MONITOR,))))
    assert members.by_key(MIGRATOR.key) is None
    with pytest.raises(SojournError, match="lists no balancer"):
        members.balancers()


def test_the_last_valid_list_stays_when_the_file_becomes_invalid(path, caplog):
    members = Members(path)
    path.write_text("[[member")
    assert members.hosts() == members.hosts() == ["h2"]
    assert caplog.text.count("The earlier list stays in force") == 1


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"key": MONITOR.key}, "listed twice"),
        ({"host": "h3"}, "the monitor on h3, or its key, is listed twice"),
        ({"role": "admin"}, "member[3].role: 'admin' is not 'balancer' or"),
        ({"key": "short"}, "member[3].key"),
        ({"host": "../h"}, "member[3].host"),
        ({"adress": "h4"}, "Did you mean member.address?"),
    ],
)
def test_a_wrong_entry_is_named(path, entry, words):
    extra = {"host": "h4", "role": "monitor", "key": "k" * 40} | entry
    path.write_bytes(msgspec.toml.encode({"member": [BALANCER, MIGRATOR, MONITOR, extra]}))
    with pytest.raises(SojournError) as caught:
        Members(path)
    assert str(caught.value).startswith(str(path))
    assert words in str(caught.value)


def test_a_later_format_is_refused(path):
    path.write_text("version = 2\n[[added_later]]")
    with pytest.raises(SojournError, match="version is 2"):
        Members(path)


def test_a_key_serves_only_its_own_host_and_role(path):
    members = Members(path)
    members.require(MONITOR, path)
    with pytest.raises(SojournError, match=f'does not list the migrator on h3.*key = "{MONITOR.key}"'):
        members.require(Member("h3", Role.MIGRATOR, MONITOR.key), path)


def test_a_key_is_made_once_and_kept_private(tmp_path):
    path = tmp_path / "key"
    assert Identity.load_or_make(path) == Identity.load_or_make(path) != Identity.load_or_make(tmp_path / "other")
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("content", [b"", b"short", b"\xff" * 40])
def test_a_damaged_key_is_reported_and_not_replaced(tmp_path, content):
    path = tmp_path / "key"
    path.write_bytes(content)
    with pytest.raises(SojournError, match=f"The key in {path} cannot be used"):
        Identity.load_or_make(path)
    assert path.read_bytes() == content


def test_a_forgotten_host_stays_out_until_it_is_let_back_under_new_keys(path, tmp_path):
    Members(path, tmp_path / "roster.json").learn_roster(
        Roster(revoked=frozenset([MIGRATOR.key]), blocked=frozenset(["h2"]))
    )
    members, renewed = Members(path, tmp_path / "roster.json"), Member("h2", Role.MIGRATOR, "n" * 40)
    assert (members.by_key(MIGRATOR.key), members.hosts()) == (None, [])
    with pytest.raises(SojournError, match="revoked by `sojourn forget`"):
        members.require(MIGRATOR, path)
    path.write_bytes(msgspec.toml.encode(MembersFile(member=(renewed,))))
    assert members.by_key(renewed.key) is None
    members.learn_roster(Roster())
    assert members.by_key(renewed.key) == renewed
    assert members.is_revoked(MIGRATOR.key)


def test_a_learned_address_holds_until_the_list_gives_another(path, tmp_path):
    reader = Members(path, tmp_path / "roster.json", writes_roster=False)
    Members(path, tmp_path / "roster.json").learn_roster(Roster({"h2": "192.0.2.7"}))
    assert reader.find("h2", Role.MIGRATOR).address == "192.0.2.7"
    path.write_bytes(msgspec.toml.encode(MembersFile(member=(replace(MIGRATOR, address="192.0.2.88"),))))
    assert reader.find("h2", Role.MIGRATOR).address == "192.0.2.88"
    assert reader.roster().addresses == {}


@pytest.mark.parametrize(("text", "words"), [("{", "Remove it"), ('{"format": 2}', "from a later Sojourn")])
def test_an_unreadable_roster_file_is_reported(path, tmp_path, text, words):
    (tmp_path / "roster.json").write_text(text)
    with pytest.raises(SojournError, match=words):
        Members(path, tmp_path / "roster.json")


def test_a_host_that_has_joined_is_remembered_and_cannot_replace_a_listed_one(path, tmp_path):
    joined = {"h2": JoinedHost("a" * 40, "c" * 40, "192.0.2.2"), "h4": JoinedHost("d" * 40, "e" * 40, "192.0.2.4")}
    Members(path, tmp_path / "roster.json").learn_roster(Roster(joined=joined))
    members = Members(path, tmp_path / "roster.json")
    members.learn_roster(Roster())  # This roster comes from a balancer that has lost its store.
    assert members.find("h4", Role.MIGRATOR) == Member("h4", Role.MIGRATOR, "d" * 40, "192.0.2.4")
    assert (members.find("h2", Role.MIGRATOR), members.by_key("a" * 40)) == (MIGRATOR, None)
    members.learn_roster(Roster(revoked=frozenset({MIGRATOR.key, "d" * 40})))
    assert (members.find("h2", Role.MIGRATOR).key, members.hosts()) == ("a" * 40, ["h2"])
