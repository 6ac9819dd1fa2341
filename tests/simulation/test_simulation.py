"""The quick set of the simulation, and proof that it fails once a safeguard is taken out of the product's own code."""

import inspect
import os
import re
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import pytest

from sojourn.balancer.state import giving_up, lost_tasks, reported_tasks
from sojourn.balancer.state.leases import Leases
from sojourn.balancer.state.restore_claims import RestoreClaims
from sojourn.model.moves import RESTORE_MODE, MoveOutcome
from sojourn.protocol import contact, destination, signals, source
from sojourn_migrator.lifecycle import checkpoint, fencing, task
from tests.simulation.judge import Violation
from tests.simulation.world import World

QUICK_SEEDS, SEARCHED_SEEDS = range(400), 2000
ONE_COPY = "One copy runs|Silence is not death|The epoch rises|A task ends only with its host"
SETTLES, SPARES = "Nothing waits for ever", "Forgetting spares other hosts"
# Each is a function, words in it, what replaces them, and the promise that must then break.
SABOTAGE = {
    "the source's journal write": (source.step, "(Do.JOURNAL, Do.SEND_GO)", "(Do.SEND_GO,)", "One copy runs"),
    "the destination's journal write": (destination.step, "(Do.JOURNAL, Do.RESUME)", "(Do.RESUME,)", ONE_COPY),
    "the commit of a move": (
        source.step,
        "_NEXT[phase]",
        "(_NEXT | {Phase.RESTORING: (Phase.COMMITTING, Do.PAUSE)})[phase]",
        ONE_COPY,
    ),
    "the epoch check of a claim": (RestoreClaims.grant, "task.epoch != claim.epoch", "False", ONE_COPY),
    "the epoch check of a report": (reported_tasks.may_follow, "told.epoch > known.epoch", "True", ONE_COPY),
    "the epoch check of a lease": (
        Leases.grant,
        "epoch >= known.epoch + known.is_inactive",
        "True",
        "A lease|" + ONE_COPY,
    ),
    "the wait for a lease": (Leases.lapsed, "(task.lease_seconds or 0)", "2", "A lease is honoured"),
    "the epoch's stride after a loss": (
        lost_tasks.unassigned,
        "next_stride(task.epoch)",
        "task.epoch",
        "A lease|" + ONE_COPY,
    ),
    "the memory of signal requests": (signals.accept, "in history.tokens", "in ()", "A signal comes once"),
    "a checkpoint's commit": (checkpoint.step, "(Do.COMMIT, Do.STORE,", "(Do.STORE,", "A stopped task stays so"),
    "the journal write before a stop is told": (checkpoint.step, "Do.JOURNAL_STOP, ", "", ONE_COPY),
    "the resume after a checkpoint": (checkpoint.step, "(Do.RESUME, Do.REPLICATE)", "(Do.REPLICATE,)", SETTLES),
    "the end of a stopped pod": (task._keep_checkpoint, "(Do.JOURNAL, Do.CLEAR_POD)", "(Do.JOURNAL,)", SETTLES),
    "the kill after the vacate time": (task._cancel, "(Do.JOURNAL, Do.START_KILL_TIMER)", "(Do.JOURNAL,)", SETTLES),
    "the check that a task has not exited": (task._end, "not (exited or abandoned)", "True", "A task runs once"),
    "the hold of a stale copy": (fencing.step, "(Do.HOLD, Do.MARK_STALE)", "(Do.MARK_STALE,)", ONE_COPY),
    "the end of a void copy": (fencing.step, "Do.CONCEDE if succeeded else Do.DISCARD", "Do.CONCEDE", SETTLES),
    "the margin of a lease": (fencing.lease_end, "TRUSTED_SHARE", "1.2", "A lease is honoured"),
    "the end of a forgotten host's pods": (fencing.step, "else Do.KILL", "else Do.CONCEDE", SETTLES),
    "the wait for a forgotten host's last move": (
        giving_up.due,
        "not awaited_hosts(registry, task, host, pool, now)",
        "True",
        SPARES,
    ),
    "the wait for hosts that fell silent together": (contact.reachable_from, "if start in group", "if False", SPARES),
    "the limit on unreported moves": (contact.are_together, "abs(one.at - other.at)", "0", SPARES),
}
# The search for a rare case begins at a seed that has shown it. After a change to the simulation it may take longer.
FIRST_SEEDS = {
    "the hold of a stale copy": 74,
    "the wait for a forgotten host's last move": 111,
    "the wait for hosts that fell silent together": 111,
    "the limit on unreported moves": 165,
}


def sabotage(monkeypatch, function, words, replacement):
    text = textwrap.dedent(inspect.getsource(function))
    assert text.count(words) == 1, f"{function.__qualname__} has changed. Tell SABOTAGE where its safeguard is now."
    namespace = dict(function.__globals__)
    exec(text.replace(words, replacement), namespace)
    monkeypatch.setattr(function, "__code__", namespace[function.__name__].__code__)


def first_violation(promise, first_seed):
    for seed in range(first_seed, first_seed + SEARCHED_SEEDS):
        try:
            World(seed).play()
        except Violation as violation:
            if re.match(promise, str(violation)):
                return str(violation)
    pytest.fail(f"No seed broke the promise: {promise}.")


def test_every_promise_holds_and_the_search_gets_everywhere():
    seen = sum((World(seed).play().seen for seed in QUICK_SEEDS), Counter())
    writes = [("departures", source.Phase[name]) for name in ("CHECKING", "HANDED_OVER", "OVER")]
    writes += [("arrivals", destination.Phase[name]) for name in ("RECEIVING", "ACCEPTED", "RUNNING", "DECLINED")]
    wanted = {("crash", when, *write) for write in writes for when in ("before", "after")}
    endings = (
        (MoveOutcome.MOVED, 1),
        (MoveOutcome.REFUSED, 0),
        (MoveOutcome.ROLLED_BACK, 0),
        (MoveOutcome.ROLLED_BACK, 2),
    )
    wanted |= {("outcome", mode, *ending) for mode in ("stop", RESTORE_MODE) for ending in endings}
    wanted |= {
        ("request", action, way) for action in ("signal", "suspend", "resume", "cancel") for way in ("kept", "direct")
    }
    wanted |= {(cause, how) for cause in ("lease-lapsed", "host-forgotten") for how in ("plain", "in doubt")}
    wanted |= {("fencing", instruction.name) for instruction in fencing.Do} | {
        ("phase", phase) for phase in task.Phase
    } - {("phase", "reserved")}
    wanted |= {("aborted", phase) for phase in source.Phase if source.State(0, phase=phase).undecided}
    wanted |= {("checkpoint", "aborted"), ("signal", "during pre-copy"), ("refused", "unreported")}
    assert wanted - seen.keys() == set()


@pytest.mark.parametrize("safeguard", SABOTAGE)
def test_it_is_caught_if_the_product_loses(safeguard, monkeypatch):
    *change, promise = SABOTAGE[safeguard]
    sabotage(monkeypatch, *change)
    violation = first_violation(promise, FIRST_SEEDS.get(safeguard, 0))
    with pytest.raises(Violation) as again:
        World(int(violation.rpartition("--seed ")[2])).play()
    assert str(again.value) == violation


def test_a_seed_tells_the_same_story_in_any_process():
    story = []
    World(5, story.append).play()
    command = [sys.executable, "-m", "tests.simulation", "--seed", "5"]
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    told = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, check=True)
    assert told.stdout.decode().splitlines() == story
    assert len(story) > 100


def test_an_accepted_copy_is_resumed_though_its_source_will_never_say_go_again():
    """The search finds this case too seldom: the keeper's answer is late, and then the source is forgotten."""
    accepted = destination.State(2, destination.Phase.ACCEPTED)
    assert destination.step(accepted, destination.SourceFinished()) == (accepted, (destination.Do.RESUME,))
