"""Tests what a ledger keeps from one run to the next, and which ledgers are refused."""

import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from sojourn.packets import LedgerError, ledger
from sojourn.packets.ledger import Ledger


@pytest.fixture
def path(tmp_path):
    """Return the path of a ledger with one finished and one unfinished packet."""
    with closing(Ledger(tmp_path / "ledger")) as first:
        first.claim(b"work", "the first program")
        first.check_first_packet(b"done")
        done, _ = (first.add(first.add_function(b"f"), b"payload", None, key, None) for key in (b"done", b"open"))
        first.finish([(b"result", False, done)])
    return tmp_path / "ledger"


def test_the_next_run_finds_results_without_their_payloads_and_each_packet_once(path):
    with closing(Ledger(path)) as second:
        second.claim(b"work", "the first program")
        done, unfinished = second.find_earlier(b"done"), second.find_earlier(b"open")
        assert (done.finished, unfinished.finished, second.find_earlier(b"new")) == (True, False, None)
        assert second.packet(second.carry_over(unfinished)).payload == b"payload"
        assert second.packet(number := second.carry_over(done)).payload is None
        assert second.take(number) == (b"done", b"result")
        assert second.find_earlier() is None
    assert path.stat().st_mode & 0o077 == 0
    assert os.listdir(path.parent) == ["ledger"]


def test_other_work_is_refused_and_changes_nothing(path):
    before = path.read_bytes()
    with closing(Ledger(path)) as second:
        with pytest.raises(LedgerError, match="of other work: it was made by the first program"):
            second.claim(b"other", "another program")
        second.claim(b"work", "another program")
        with pytest.raises(LedgerError, match="does not have this run's first packet"):
            second.check_first_packet(b"other")
        with pytest.raises(LedgerError, match="it was made by the first program"):
            second.check_title()
    assert path.read_bytes() == before


def test_a_ledger_in_use_is_refused_unless_it_is_released_in_time(path, monkeypatch):
    first = Ledger(path)
    with monkeypatch.context() as patch:
        patch.setattr(ledger, "BUSY_SECONDS", 0)
        with pytest.raises(LedgerError, match="in use by another program"):
            Ledger(path)
    monkeypatch.setattr(ledger, "BUSY_SECONDS", 60)
    threading.Timer(0.1, first.close).start()
    Ledger(path).close()


def execute(path, statement):
    with closing(sqlite3.connect(path)) as database:
        database.execute(statement)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.write_text("my notes\n"), "some other kind of file"),
        (lambda path: path.write_text("x"), "some other kind of file"),
        (lambda path: execute(path, "PRAGMA application_id = 0"), "some other database"),
        (lambda path: execute(path, "PRAGMA user_version = 2"), "is of format 2, and this Sojourn reads 1"),
        (lambda path: os.truncate(path, 5000), "cannot be used: .*malformed"),
        (lambda path: os.chown(path, 12345, 12345), "belongs to another user"),
    ],
)
def test_a_file_that_is_not_this_users_ledger_is_refused_and_left_alone(path, damage, words):
    damage(path)
    before = path.read_bytes()
    with pytest.raises(LedgerError, match=words):
        Ledger(path)
    assert path.read_bytes() == before


def test_an_unusable_path_is_refused_with_the_cause(tmp_path):
    with pytest.raises(LedgerError, match="No such file or directory"):
        Ledger(tmp_path / "nowhere/ledger")
    with pytest.raises(LedgerError, match="some other kind of file"):
        Ledger(tmp_path)


PROGRAM = """
import enum, typing
from dataclasses import dataclass
class Mode(enum.Enum):
    FAST = 10
class Point(typing.NamedTuple):
    x: int
SCALE = 20
@dataclass
class Case:
    names: frozenset
    _WEIGHTS = (30, 0.5)
    def size(self):
        return len(self.names) + self.margin + 40
    @property
    def margin(self):
        return self.least() + 50
    @staticmethod
    def least():
        return 60
def solve(case):
    return SCALE * case.size() if case.mode in {"a", "b", "c"} else solve(case)
from sojourn.packets.fingerprint import fingerprint
print(fingerprint((solve, lambda: 70, Case(frozenset("abcdef80")), Mode.FAST, Point(90))).hex())
"""


def keys(*programs, seed):
    each = f"for program in {programs!r}: exec(program)"
    return subprocess.check_output([sys.executable, "-c", each], env={"PYTHONHASHSEED": str(seed)}).split()


def test_a_packet_has_the_same_key_in_the_next_run_unless_its_code_or_data_have_changed():
    found = keys(PROGRAM, *(PROGRAM.replace(str(number), "11") for number in range(10, 100, 10)), seed=1)
    assert len(set(found)) == 10
    assert keys(f"# moved down\n\n{PROGRAM}", seed=2) == found[:1]
