"""Finding the task, host or signal that a user means."""

import pytest
from msgspec.structs import replace

from sojourn.errors import SojournError
from sojourn.model.selectors import (
    check_host,
    check_job_name,
    find_tasks,
    host_matches,
    parse_signal,
    single_task,
    split_globs,
)
from sojourn.model.tasks import TaskInfo, TaskState

ME, OTHER = 1000, 1001


def task(job, name=None, uid=ME, state=TaskState.RUNNING, started_at=0.0):
    return TaskInfo(f"{job}.0", job, name, "someone", uid, "h1", state, ("true",), "10.201.0.2", 1, started_at)


def find_task(reference, tasks, uid):
    return single_task(find_tasks(reference, tasks, uid))


@pytest.mark.parametrize("reference", ["k3f9.0", "k3f9", "k3", "train"])
def test_a_job_is_found_by_id_prefix_or_name(reference):
    assert find_task(reference, [task("k4aa"), task("k3f9", "train")], ME).job == "k3f9"


def test_an_id_wins_over_a_name_and_a_name_over_a_prefix():
    tasks = [task("a1aa", "k3f9"), task("b2bb", "k3"), task("k3f9")]
    assert [find_task(reference, tasks, ME).job for reference in ("k3f9", "k3")] == ["k3f9", "b2bb"]


def test_a_name_means_ones_own_job_a_live_one_first_and_then_the_newest():
    theirs, live = task("a1aa", "x", OTHER), task("b2bb", "x")
    old, new = (task(job, "x", ME, TaskState.EXITED, at) for job, at in (("c3cc", 1), ("d4dd", 2)))
    assert find_task("x", [theirs, new, old, live], ME) == live
    assert find_task("x", [theirs, new, old], ME) == new
    assert find_task("x", [theirs], ME) == theirs


@pytest.mark.parametrize("reference", ["k3", "twin"])
def test_an_ambiguous_reference_lists_the_candidates(reference):
    with pytest.raises(SojournError, match=r"could mean 2 jobs \(k3aa, k3bb\)"):
        find_task(reference, [task("k3bb", "twin"), task("k3aa", "twin")], ME)


@pytest.mark.parametrize("reference", ["", "z9"])
def test_an_empty_or_unknown_reference_finds_nothing(reference):
    with pytest.raises(SojournError, match="There is no task or job"):
        find_task(reference, [task("k3f9")], ME)


@pytest.mark.parametrize("name", ["", "1234", " x", "a\nb", "x" * 65])
def test_a_name_that_would_mislead_is_refused(name):
    check_job_name("1st run, café")
    with pytest.raises(SojournError, match="name") as caught:
        check_job_name(name)
    assert caught.value.exit_code == 2


@pytest.mark.parametrize(("name", "hint"), [("lab1", "Did you mean lab-1"), ("printer", "`sojourn hosts` lists them")])
def test_an_unknown_host_comes_with_a_hint(name, hint):
    check_host("lab-1", ["lab-1"])
    with pytest.raises(SojournError, match=hint):
        check_host(name, ["lab-1"])


def test_a_job_finds_all_its_tasks_in_order_and_a_task_id_finds_one():
    tasks = [replace(task("k3f9", "train"), task=f"k3f9.{index}") for index in (10, 2, 1)]
    for reference in ("k3f9", "k3", "train"):
        assert [found.index for found in find_tasks(reference, tasks, ME)] == [1, 2, 10]
    assert [found.index for found in find_tasks("k3f9.1", tasks, ME)] == [1]
    with pytest.raises(SojournError, match=r"has 3 tasks. Name one, like k3f9\.1"):
        find_task("k3f9", tasks, ME)


@pytest.mark.parametrize(
    ("text", "number"),
    [*((text, 1) for text in ("HUP", "SIGHUP", "hup", "SigHup", "1", "-1", "-HUP")), ("rtmin+2", 36), ("RTMAX-1", 63)],
)
def test_a_signal_is_parsed_in_any_usual_spelling(text, number):
    assert parse_signal(text) == number


@pytest.mark.parametrize("text", ["", "0", "65", "HUPP", "_IGN", "RTMAX-40", "RTMIN+31", "\N{SUPERSCRIPT TWO}"])
def test_an_invalid_signal_is_refused(text):
    with pytest.raises(ValueError, match="there is no signal"):
        parse_signal(text)


def test_a_comma_within_brackets_does_not_split_a_glob():
    globs = split_globs("lab-*, gpu-[1,3] big")
    assert globs == ["lab-*", "gpu-[1,3]", "big"]
    assert [host_matches(f"gpu-{number}", globs) for number in (1, 2, 3)] == [True, False, True]
