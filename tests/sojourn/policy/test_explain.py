"""The explanations that `sojourn why` prints."""

from sojourn.model.hosts import HostState
from sojourn.policy import explain
from tests.sojourn.policy.scenes import GUEST, MEMBER, group_host, host, job, scene, task


def test_a_task_that_has_to_leave_is_told_what_happens_and_what_is_wrong_with_each_host():
    hosts = host("h1", state=HostState.DRAINING), host("h2", 4, state=HostState.CLOSED), host("h3", 4), host("h4")
    sentence, rows = explain.of_task(scene(*hosts, task("a", "h1")), "a")
    assert sentence == "It is to move to h3, as h1 is draining."
    assert [row.host for row in rows[:2]] == ["h1", "h3"]
    obstacles = {row.host: row.obstacle for row in rows}
    assert (obstacles["h2"], obstacles["h3"]) == ("it is closed", None)
    assert "0 B of memory to spare" in obstacles["h4"]


def test_a_guest_is_told_how_long_it_runs_on():
    sentence, _ = explain.of_task(scene(group_host("h1", 4, gpus=1), task("a", "h1", gpus=1), job("p", gpus=1)), "a")
    assert "It runs on for 65.0 s, and then gets its kill signal." in sentence


def test_a_task_is_told_that_it_stays_while_room_is_made():
    lab = group_host("h1", 4, gpus=1), host("h2", 4), task("a", "h1", gpus=1), task("b", "h1"), job("p", gpus=1)
    assert "room is being made on h1" in explain.of_task(scene(*lab, automatic=True), "b")[0]


def test_a_waiting_job_is_told_what_each_host_lacks_and_where_room_is_kept():
    waiting = job("j", 3, GUEST, gpus=1)
    lab = host("h1", 4, gpus=1), task("a", "h1", gpus=1)
    sentence, (row,) = explain.of_request(scene(*lab, waiting), waiting, "j")
    assert (sentence.endswith("Room is kept on h1."), row.obstacle) == (True, "it has 0 of 1 GPUs free")


def test_a_priority_job_is_told_when_it_is_due_or_why_it_has_no_guarantee():
    waiting = job("p", 1, waited=40)
    for uid, words in ((GUEST, "it is due in 60.0 s"), (MEMBER, "hosts cannot be cleared for it")):
        assert words in explain.of_request(scene(group_host("h1"), task("a", "h1", uid=uid), waiting), waiting, "p")[0]


def test_a_move_by_hand_goes_to_a_host_that_fits_or_else_to_one_that_can_say_why_not():
    mover = task("a", "h1")
    lab = host("h1", 9), host("h2"), host("h4", 9, fresh=False), mover
    assert [explain.best_destination(scene(*lab, *more), mover) for more in ([host("h3", 4)], [])] == ["h3", "h2"]


def test_a_rank_that_is_moving_to_a_host_that_has_fallen_silent_is_told_where_it_is_going():
    lab = host("h1", 4), host("h3", 4), task("a", "h1", gang="job", destination="h2")
    assert explain.of_task(scene(*lab), "a")[0] == "It is moving to h2."
