"""The balancer's store in SQLite."""

import sqlite3
from contextlib import closing

import msgspec
import pytest
from msgspec.structs import replace

from sojourn.balancer.state.submission import Submission
from sojourn.balancer.storage.sqlite_store import FORMAT_VERSION, Store
from sojourn.errors import SojournError
from sojourn.messages.commands import Submit
from sojourn.model.moves import MoveInfo, MoveOutcome
from sojourn.model.record import User
from sojourn.model.tasks import Launch, TaskInfo, TaskSpec, TaskState

FIRST = TaskInfo("k3f9.0", "k3f9", "café", "ada", 1000, "h1", TaskState.RUNNING, ("spin",), "10.201.0.2", 1, 0.0)
SECOND = replace(FIRST, task="m4aa.0", job="m4aa")
EARLY = MoveInfo("b" * 12, FIRST.task, "h1", "h2", MoveOutcome.MOVED, 1.0, 2)
LATE = MoveInfo("a" * 12, SECOND.task, "h1", "h2", MoveOutcome.REFUSED, 2.0, 1)
LAUNCH = Launch((b"spin", b"caf\xe9"), (b"TOKEN=open-sesame",), b"/home/ada")
SPEC = TaskSpec(FIRST.task, None, User(1000, 1000, (), "ada"), ("spin",), "10.201.0.2/16", 0.0)
SUBMISSION = Submission(Submit(Launch((b"",), (), LAUNCH.folder)), (SPEC,), "h1")
QUEUED = replace(FIRST, host="", state=TaskState.QUEUED, in_queue=True)
BEFORE_THE_QUEUE = """
CREATE TABLE counters (name TEXT PRIMARY KEY, value INTEGER NOT NULL);
CREATE TABLE tasks (task TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE moves (move TEXT PRIMARY KEY, task TEXT NOT NULL, started_at REAL NOT NULL, record BLOB NOT NULL);
CREATE INDEX moves_by_task ON moves (task);
CREATE TABLE notices (task TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE claims (task TEXT PRIMARY KEY, record BLOB NOT NULL);
PRAGMA user_version = 1;
INSERT INTO counters VALUES ('term', 7);
INSERT INTO tasks VALUES ('k3f9.0', CAST('{"task": "k3f9.0", "job": "k3f9", "name": "café", "user": "ada", "uid": 1000,
    "host": "h1", "state": "running", "command": ["spin"], "address": "10.201.0.2", "epoch": 1, "started_at": 0.0}'
    AS BLOB));
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "registry.db"


def test_what_was_saved_last_is_there_after_reopening(path):
    store, moved = Store(path), replace(FIRST, host="h2", epoch=2)
    store.save([FIRST, SECOND], [LATE, EARLY])
    store.save([moved], [EARLY])
    again = Store(path)
    assert set(again.tasks()) == {moved, SECOND}
    assert (again.moves(None), again.moves(SECOND.task)) == ((EARLY, LATE), (LATE,))


def test_a_forgotten_task_takes_its_moves_along(path):
    store = Store(path)
    store.save([FIRST, SECOND], [EARLY, LATE])
    store.forget([FIRST.task])
    assert (store.tasks(), store.moves(None)) == ([SECOND], (LATE,))


def test_the_term_rises_even_if_the_clock_goes_back(path):
    assert [Store(path).next_term(at_least) for at_least in (100, 100, 5, 500)] == [100, 101, 102, 500]


def test_a_later_format_is_refused(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    with pytest.raises(SojournError, match=f"{path} is of format {FORMAT_VERSION + 1}, from a later Sojourn"):
        Store(path)


def test_a_damaged_file_is_refused_by_name(path):
    path.write_bytes(b"not a database" * 100)
    with pytest.raises(SojournError, match=f"Cannot open {path}"):
        Store(path)


def test_a_submission_is_kept_with_its_launch_and_its_tasks(path):
    store, begun = Store(path), replace(SUBMISSION, begun=True)
    store.add_submission(SUBMISSION, LAUNCH, [QUEUED])
    store.save_submission(begun)
    again = Store(path)
    assert (again.submissions(), again.launch(SUBMISSION.id), again.tasks()) == ([begun], LAUNCH, [QUEUED])


def test_a_dropped_submission_is_not_brought_back_by_a_late_change(path):
    store = Store(path)
    store.add_submission(SUBMISSION, LAUNCH, [QUEUED])
    store.drop_submission(SUBMISSION.id)
    store.save_submission(SUBMISSION)
    assert (Store(path).submissions(), Store(path).tasks()) == ([], [QUEUED])


def test_the_hosts_that_tasks_are_kept_off_are_replaced_as_a_whole(path):
    store = Store(path)
    store.save_vacated({FIRST.task: frozenset({"h1"})})
    for vacated in ({SECOND.task: frozenset({"h1", "h2"}), "x1.0": frozenset()}, {}):
        store.save_vacated(vacated)
        assert Store(path).vacated() == vacated


def test_nobody_else_can_read_the_environment_of_a_queued_job(path):
    store = Store(path)
    store.add_submission(SUBMISSION, LAUNCH, [QUEUED])
    assert {file.stat().st_mode & 0o077 for file in path.parent.iterdir()} == {0}


@pytest.fixture
def old_store(path):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(BEFORE_THE_QUEUE)
    path.chmod(0o644)
    return path


def test_a_store_from_before_the_queue_keeps_its_tasks_and_its_term(old_store):
    store = Store(old_store)
    assert (store.tasks(), store.next_term(0)) == ([FIRST], 8)


def test_a_store_from_before_the_queue_gains_its_tables(old_store):
    store = Store(old_store)
    assert (store.submissions(), store.vacated()) == ([], {})
    store.add_submission(SUBMISSION, LAUNCH, [QUEUED])
    assert Store(old_store).submissions() == [SUBMISSION]


def test_a_store_from_before_the_queue_becomes_private(old_store):
    Store(old_store)
    assert old_store.stat().st_mode & 0o077 == 0


def test_an_environment_is_in_no_file_once_its_job_has_started(tmp_path):
    def is_on_disk():
        stored = msgspec.json.encode(LAUNCH)
        return any(stored in path.read_bytes() for path in tmp_path.iterdir())

    store = Store(tmp_path / "registry.sqlite")
    store.add_submission(SUBMISSION, LAUNCH, [QUEUED])
    assert is_on_disk()
    store.drop_submission(SUBMISSION.id)
    assert not is_on_disk()
