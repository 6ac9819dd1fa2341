"""A reader that follows the messages, from whenever it joins, has the balancer's picture."""

import asyncio
import json
import random
from collections import defaultdict

from msgspec.structs import replace

from sojourn.feeds.client_state import ClientState
from sojourn.feeds.event_log import LONGEST_PATH, EventLog
from sojourn.feeds.history import KEPT_SECONDS
from sojourn.model.hosts import HostState
from sojourn.model.moves import MoveOutcome
from sojourn.model.reasons import Reason
from sojourn.policy import Decision
from tests.sojourn.feeds.pools import TASK, host, move, task


def read(gazette, position):
    position, dispatches = asyncio.run(gazette.after(position, 0))
    return position, [dispatch.data for dispatch in dispatches]


def test_readers_that_join_late_or_fall_behind_all_get_the_same_picture():
    dice, gazette, snapshots = random.Random(1), EventLog(7, ()), defaultdict(int)
    readers = {every: (None, ClientState(), {}) for every in (1, 3, 150)}
    for turn in range(1, 451):
        gazette.moved(move(turn, "h1", "h2")) if dice.random() < 0.6 else None
        gazette.decide("move", Decision(TASK.task, "h2", "Why not.")) if dice.random() < 0.6 else None
        hosts = [host(f"h{number}", dice.choice((1, 2))) for number in dice.sample(range(6), 5)]
        gazette.publish(hosts, [task(number, cpu=dice.choice((0, 1))) for number in dice.sample(range(9), 6)], turn)
        for every, (position, picture, sequences) in readers.items():
            if turn % every == 0:
                reached, messages = read(gazette, position)
                readers[every] = reached, picture, sequences
                for data in messages:
                    picture.take(data)
                    if (message := json.loads(data))["topic"] == "snapshot":
                        sequences.update(message["sequences"])
                        snapshots[every] += 1
                    else:
                        sequences[message["topic"]] += 1
                        assert message["sequence"] == sequences[message["topic"]]
                for part in ("hosts", "tasks", "moves", "decisions"):
                    assert getattr(picture, part) == getattr(gazette, part)
    assert snapshots == {1: 1, 3: 1, 150: 3}


def test_an_edition_has_only_what_has_changed_and_always_a_sign_of_life():
    gazette = EventLog(7, ())
    gazette.publish([host("h1"), host("h2")], [TASK], 1)
    position = gazette.position
    gazette.publish([host("h1"), host("h2", 3)], [TASK], 2)
    gazette.publish([host("h1"), host("h2", 3)], [TASK], 3)
    messages = map(json.loads, read(gazette, position)[1])
    assert [(one["topic"], [row["host"] for row in one["records"]]) for one in messages] == [
        ("hosts", ["h2"]),
        ("hosts", []),
    ]


def test_a_path_has_the_moves_that_were_made_each_once():
    gazette = EventLog(7, [move(1, "h1", "h2"), move(2, "h2", "h4", MoveOutcome.ROLLED_BACK)])
    for _ in range(2):
        gazette.moved(move(3, "h2", "h3"))
        gazette.publish([], [replace(TASK, host="h3")], 1)
    assert (gazette.tasks[TASK.task].path, len(gazette.moves)) == (("h1", "h2", "h3"), 3)
    for number in range(4, 30):
        gazette.moved(move(number, f"h{number - 1}", f"h{number}"))
    gazette.publish([], [replace(TASK, host="h29")], 2)
    assert gazette.tasks[TASK.task].path == tuple(f"h{number}" for number in range(30 - LONGEST_PATH, 30))


def test_no_command_and_no_words_of_a_reason_are_told():
    gazette, reasons = EventLog(7, ()), (Reason("device", "It has /home/ada/private open."),)
    gazette.moved(replace(move(1, "h1", "h2", MoveOutcome.REFUSED), reasons=reasons))
    gazette.publish([], [replace(TASK, command=("private",), reasons=reasons, left_in="/private")], 1)
    told = b"".join(read(gazette, 0)[1] + read(gazette, None)[1])
    assert b'"reasons":["device"]' in told
    assert b"private" not in told


def test_history_has_gaps_where_nothing_was_known_and_does_not_grow():
    gazette = EventLog(7, ())
    gazette.publish([host("h1", 1)], [], 10)
    gazette.publish([host("h1", 9)], [], 11)
    gazette.publish([host("h1", 2, state=HostState.UNKNOWN), host("h2", 3)], [], 12)
    gazette.publish([host("h1", 4), host("h2", 5)], [], 14)
    loads = gazette.history.of(["h1", "h2"], 0)
    assert (loads.times, loads.pool.load, loads.pool.cpus) == ([10, 12, 14], [1, 3, 9], [4, 4, 8])
    assert [series.load for series in loads.hosts.values()] == [[1, None, 4], [None, 3, 5]]
    gazette.publish([], [], 13 + KEPT_SECONDS)
    assert gazette.history.of([], 0).pool.load == [9, None]
