"""Which of the waiting jobs start."""

from sojourn.policy import plan
from sojourn.policy.queueing import MISSES_PER_USER, STARVATION_SECONDS
from tests.sojourn.policy.scenes import GUEST, actions, group_host, host, job, scene, task

LONG = STARVATION_SECONDS + 1
LARGE = job("large", 4, GUEST, LONG, head_seconds=LONG)


def test_the_user_who_has_less_goes_first():
    jobs = job("a", uid=4, gpus=1, waited=50), job("b", uid=5, gpus=1)
    assert actions(host("h1", 4, gpus=2), task("t", "h1", uid=4, gpus=1), *jobs) == {"b": "starts on h1"}


def test_of_two_who_have_nothing_the_one_who_has_just_had_a_turn_waits():
    jobs = job("a", uid=4, gpus=1, waited=90, head_seconds=20), job("b", uid=5, gpus=1, waited=50, head_seconds=50)
    assert actions(host("h1", 4, gpus=1), *jobs) == {"b": "starts on h1"}


def test_many_jobs_that_wait_for_a_gpu_do_not_hold_up_one_that_needs_none():
    jobs = [job(f"g{n}", uid=GUEST, gpus=1, waited=9) for n in range(2 * MISSES_PER_USER)]
    lab = host("h1", 4, gpus=1), task("t", "h1", gpus=1)
    assert actions(*lab, *jobs, job("plain", uid=GUEST)) == {"plain": "starts on h1"}


def test_a_priority_group_does_not_starve_a_large_job_on_hosts_that_are_not_its_own():
    lab = host("h1", 3), group_host("h2"), task("t", "h1"), task("a", "h2", gpus=1), job("p", 1)
    assert (actions(*lab), actions(*lab, LARGE)) == ({"p": "starts on h1"}, {})


def test_on_its_own_hosts_a_priority_job_goes_before_a_large_job():
    assert actions(group_host("h1", 3), task("t", "h1"), LARGE, job("p", 1)) == {"p": "starts on h1"}


def test_a_large_job_of_the_group_is_not_starved_by_its_small_ones():
    large = job("large", 4, 2, LONG, head_seconds=LONG)
    assert actions(group_host("h1", 3), task("t", "h1", uid=1), large, job("p", 1)) == {}


def test_room_stays_kept_on_a_host_that_a_task_is_moving_to():
    assert actions(host("h1", 4), host("h2"), task("t", "h2", destination="h1"), LARGE, job("small", 1, 5)) == {}


def test_a_job_that_joins_does_not_cost_its_users_large_job_its_turn():
    jobs = LARGE, job("inner", 9, GUEST, joins_job=True), job("small", 1, 5)
    assert actions(host("h1", 3), task("t", "h1"), *jobs) == {}


def test_a_job_that_no_host_could_hold_is_unsatisfiable_and_has_no_room_kept():
    made = plan(scene(host("h1", 3), task("t", "h1"), job("huge", 5, GUEST, 9), job("large", 4, GUEST)))
    assert made.unsatisfiable == {"huge"}
    assert ["Room is kept on h1" in made.waiting[name] for name in ("huge", "large")] == [False, True]


def test_room_kept_for_a_guest_does_not_crowd_out_that_for_a_large_job_of_the_group():
    jobs = job("guest", 4, GUEST, LONG + 9, head_seconds=LONG + 9), job("large", 4, 2, LONG, head_seconds=LONG)
    assert actions(group_host("h1", 3), task("t", "h1", uid=1), *jobs, job("p", 1)) == {}
