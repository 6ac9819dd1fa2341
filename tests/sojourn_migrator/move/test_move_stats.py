from sojourn.config.schema import Config
from sojourn_migrator.move.move_stats import MoveStats

SMALL_TASK_SECONDS = 0.07


def test_the_slow_freezes_of_a_drain_do_not_put_a_small_task_over_the_balancers_budget():
    stats = MoveStats()
    for _ in range(50):
        stats.record_freeze(SMALL_TASK_SECONDS * stats.freeze_factor, 1.0)
    assert SMALL_TASK_SECONDS < SMALL_TASK_SECONDS * stats.freeze_factor < Config().balance.max_freeze
