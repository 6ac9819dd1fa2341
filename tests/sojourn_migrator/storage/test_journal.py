"""Tests of what the journal recovers after a crash."""

import asyncio

import pytest

from sojourn.errors import SojournError
from sojourn.model.reasons import Reason
from sojourn_migrator import refusal
from sojourn_migrator.storage import journal
from sojourn_migrator.storage.journal import Journal


def write(folder, *records, entry=None):
    entry = entry or Journal(folder, str).entry("move")
    for record in records:
        asyncio.run(entry.write(record))
    return entry


def recovered(folder):
    return [record for _, record in Journal(folder, str).recover()]


def tear(folder, *records):
    data = (folder / "move").read_bytes()
    for record in records:
        assert record.encode() in data
        data = data.replace(record.encode(), bytes(len(record)))
    (folder / "move").write_bytes(data)


def test_the_last_record_is_recovered_and_writing_goes_on_from_it(tmp_path):
    write(tmp_path, "first and longest", "second", "third")
    ((entry, record),) = Journal(tmp_path, str).recover()
    write(tmp_path, "fourth", entry=entry)
    assert (record, recovered(tmp_path)) == ("third", ["fourth"])


def test_a_torn_write_leaves_the_previous_record_even_twice_in_a_row(tmp_path):
    write(tmp_path, "first", "second", "third")
    tear(tmp_path, "third")
    ((entry, record),) = Journal(tmp_path, str).recover()
    write(tmp_path, "fourth", entry=entry)
    tear(tmp_path, "fourth")
    assert (record, recovered(tmp_path)) == ("second", ["second"])


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda folder: tear(folder, "first", "second"), id="both-slots"),
        pytest.param(lambda folder: (folder / "move").write_bytes(b""), id="empty"),
        pytest.param(lambda folder: write(folder, 42), id="another-type"),
        pytest.param(lambda folder: (folder / "move").write_bytes((folder / "move").read_bytes()[:10]), id="truncated"),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, damage):
    write(tmp_path, "first", "second")
    damage(tmp_path)
    with pytest.raises(SojournError, match=f"{tmp_path / 'move'} is damaged"):
        recovered(tmp_path)


def test_a_later_format_is_refused_and_the_older_slot_is_not_used_instead(tmp_path, monkeypatch):
    entry = write(tmp_path, "first")
    with monkeypatch.context() as later:
        later.setattr(journal, "FORMAT_VERSION", 99)
        write(tmp_path, "second", entry=entry)
    with pytest.raises(SojournError, match=f"{tmp_path / 'move'} is of format 99, from a later Sojourn"):
        recovered(tmp_path)


def test_the_first_write_reserves_room_for_the_longest_reasons(tmp_path):
    entry, path = write(tmp_path, ()), tmp_path / "move"
    before = path.stat()
    reasons = refusal.bounded([Reason("c" * 100, f"{number} {'界' * 2000}") for number in range(100)])
    write(tmp_path, reasons, reasons, entry=entry)
    after = path.stat()
    assert (after.st_ino, after.st_size) == (before.st_ino, before.st_size)
    assert before.st_blocks * 512 >= before.st_size
    assert Journal(tmp_path, tuple[Reason, ...]).recover()[0][1] == reasons


def test_a_dropped_entry_is_not_brought_back_by_a_late_write(tmp_path):
    entry = write(tmp_path, "first")
    asyncio.run(entry.drop())
    write(tmp_path, "late", entry=entry)
    assert list(tmp_path.iterdir()) == []


def test_a_file_that_was_never_complete_is_removed(tmp_path):
    (tmp_path / ".move").write_bytes(b"half")
    assert (recovered(tmp_path), list(tmp_path.iterdir())) == ([], [])
