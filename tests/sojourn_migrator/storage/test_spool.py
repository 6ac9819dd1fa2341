"""Tests of the spool, which keeps a task's output on disk."""

import pytest

from sojourn_migrator.storage import spool
from sojourn_migrator.storage.spool import SEGMENT_BYTES, SpoolWriter

LIMIT = 4 * SEGMENT_BYTES


def fill(writer):
    frames = []
    for number in range(100):
        frame = 1 + number % 2, bytes([number]) * (SEGMENT_BYTES // 4)
        if not writer.append(*frame):
            return frames
        frames.append(frame)
    return pytest.fail("the spool never filled")


def read_all(folder, cursor=0):
    everything, any_dropped = [], False
    while True:
        frames, cursor, dropped = spool.read(folder, cursor)
        everything, any_dropped = everything + frames, any_dropped or dropped
        if not frames:
            return everything, cursor, any_dropped


def test_an_empty_spool_reads_as_nothing(tmp_path):
    assert (spool.read(tmp_path, 0), spool.end(tmp_path)) == (([], 0, False), 0)


def test_both_streams_come_back_in_order_across_segments(tmp_path):
    writer = SpoolWriter(tmp_path, LIMIT)
    written = fill(writer)
    assert len(spool.segments(tmp_path)) > 1
    assert read_all(tmp_path) == (written, writer.cursor, False)
    assert spool.end(tmp_path) == writer.cursor


def test_a_new_writer_goes_on_where_the_last_stopped_and_cursors_stay_valid(tmp_path):
    SpoolWriter(tmp_path, LIMIT).append(1, b"before")
    cursor = read_all(tmp_path)[1]
    SpoolWriter(tmp_path, LIMIT).append(2, b"\x00after\xff")
    assert read_all(tmp_path, cursor)[0] == [(2, b"\x00after\xff")]


def test_a_frame_that_is_half_written_is_not_read_yet(tmp_path):
    writer, segment = SpoolWriter(tmp_path, LIMIT), tmp_path / "0"
    writer.append(1, b"whole")
    cursor = writer.cursor
    writer.append(1, b"half")
    data = segment.read_bytes()
    for length in range(cursor, len(data)):
        segment.write_bytes(data[:length])
        assert spool.read(tmp_path, 0) == ([(1, b"whole")], cursor, False)


def test_at_the_limit_only_a_tasks_final_output_is_accepted(tmp_path):
    writer = SpoolWriter(tmp_path, LIMIT)
    assert LIMIT <= sum(len(data) for _, data in fill(writer)) <= LIMIT + SEGMENT_BYTES
    assert spool.is_full(tmp_path, LIMIT)
    assert not writer.append(1, b"more")
    assert writer.append(1, b"last", past_limit=True)


def test_unread_output_is_never_dropped(tmp_path):
    written = fill(SpoolWriter(tmp_path, LIMIT))
    spool.make_room(tmp_path, 0, LIMIT)
    assert read_all(tmp_path)[0] == written


def test_reading_makes_room_and_a_later_reader_is_told_of_the_gap(tmp_path):
    writer = SpoolWriter(tmp_path, LIMIT)
    written = fill(writer)
    cursor = writer.cursor
    spool.make_room(tmp_path, cursor, LIMIT)
    assert writer.append(1, b"more")
    assert read_all(tmp_path, cursor) == ([(1, b"more")], writer.cursor, False)
    frames, _, dropped = read_all(tmp_path)
    assert dropped
    assert frames == [*written, (1, b"more")][-len(frames) :]
