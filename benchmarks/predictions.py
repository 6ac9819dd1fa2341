"""How often the freeze is predicted within a factor of two, over the situations that the test suite moves."""

import secrets
from collections.abc import Iterator

from benchmarks.harness import Result, a_testbed
from tests.cluster.lab import Lab
from tests.cluster.situations import SITUATIONS


def _freeze_over_prediction(lab: Lab, command: tuple[str, ...]) -> float:
    gate = lab.shared / secrets.token_hex(4)
    job = lab.start("env", f"GATE={gate}", *command, user="user1")
    lab.await_output(job, "paused")
    move = lab.ask("h1", "migrate", job, "h2", user="user1")
    gate.touch()
    lab.sh("h1", "sojourn", "wait", job)
    return float(move["freeze_seconds"] / move["predicted_freeze_seconds"])


def run() -> Iterator[Result]:
    with a_testbed(hosts=2) as lab:
        ratios = {name: _freeze_over_prediction(lab, command) for name, command in SITUATIONS.items()}
    wrong = [f"{name} ({ratio:.1f}x)" for name, ratio in ratios.items() if not 0.5 <= ratio <= 2]
    detail = f"{len(ratios) - len(wrong)} of {len(ratios)}" + "".join(f"; not {one}" for one in wrong)
    share = 100 * (1 - len(wrong) / len(ratios))
    yield Result("situations whose freeze was predicted within a factor of two", share, 90, "%", detail, at_least=True)
