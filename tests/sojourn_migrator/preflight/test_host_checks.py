"""Whether this host can take a task, before its files are looked at."""

import pytest
from msgspec.structs import replace

from sojourn.config.paths import CRIU_FOLDER
from sojourn.config.schema import Config, HostSection, LocalSection, Size
from sojourn.model.reasons import Reason
from sojourn.model.record import User
from sojourn.model.tasks import TaskSpec
from sojourn.text import MIB, TIB
from sojourn_migrator import refusal
from sojourn_migrator.criu.installation import CriuInstallation
from sojourn_migrator.messages.migration import Offer
from sojourn_migrator.preflight import host_checks
from sojourn_migrator.tasks.environment import PodEnvironment

SPEC = TaskSpec("k3f9.0", None, User(1000, 1000, (), "ada"), ("spin",), "10.201.0.2/16", 0.0)
HUGE = 1_000_000 * TIB


@pytest.fixture
def check(tmp_path):
    def check(properties=(), reserved=(0, 0), reserve=0, criu_version="4.2.1", **changes):
        config = Config(local=LocalSection("h2"), hosts={"h2": HostSection(Size(reserve))})
        criu = CriuInstallation((f"{CRIU_FOLDER}/criu",), "", criu_version)
        checks = host_checks.HostChecks(PodEnvironment(tmp_path, lambda: config, criu, None, None), b"", lambda: 0)
        offer = Offer("0" * 12, SPEC, 1, 0, replace(checks.properties, **dict(properties)), MIB, MIB, b"")
        return list(checks.refusals(replace(offer, **changes), *reserved, None))

    return check


@pytest.mark.parametrize("properties", [{}, {"cpu_features": frozenset()}, {"criu_version": "4.2"}])
def test_a_host_that_has_all_the_task_relies_on_takes_it(check, properties):
    assert check(properties) == []


def test_a_task_whose_sve_state_the_first_release_has_not_checked_is_refused(check):
    assert "does not check the SVE registers" in check({"cpu_features": frozenset({"sve"})})[-1].message


@pytest.mark.parametrize(
    ("case", "code", "words"),
    [
        ({"properties": {"machine": "vax"}}, "cpu", "the task runs on vax"),
        ({"properties": {"cpu_features": frozenset({"avx9000"})}}, "cpu", "lacks avx9000"),
        ({"properties": {"criu_version": "3.17.1"}}, "criu-version", "CRIU 4.2.1, and the source 3.17.1"),
        ({"criu_version": "4.1.1"}, "criu-version", "h2 cannot use its CRIU. Sojourn works only with CRIU 4.2.x"),
        ({"criu_version": "4.3"}, "criu-version", "and this is 4.3. Run `sojourn setup`"),
        ({"properties": {"cpu_features": frozenset({"sve-vector-bits:4096"})}}, "cpu", "lacks sve-vector-bits:4096"),
        ({"properties": {"network": "10.9.0.0/16"}}, "network-range", "is 10.201.0.0/16 with port 4789"),
        ({"memory_bytes": HUGE}, "no-memory", "of memory to spare"),
        ({"reserved": (HUGE, 0)}, "no-memory", "0 B of memory to spare"),
        ({"reserve": HUGE}, "no-memory", "0 B of memory to spare"),
        ({"disk_bytes": HUGE}, "no-disk", "free in"),
        ({"reserved": (0, HUGE)}, "no-disk", "0 B free in"),
    ],
)
def test_an_obstacle_is_named_with_its_host(check, case, code, words):
    (reason,) = check(**case)
    assert reason.code == code
    assert words in reason.message
    assert "h2" in reason.message


def test_a_page_stream_of_a_later_version_is_refused(check):
    (reason,) = check(stream_version=99)
    assert reason.code == "stream-version"
    assert "Version 99 of the page stream" in reason.message


def test_all_obstacles_are_given_at_once(check):
    reasons = check({"machine": "vax"}, memory_bytes=HUGE, disk_bytes=HUGE)
    assert [reason.code for reason in reasons] == ["cpu", "no-memory", "no-disk"]


def test_repeated_reasons_are_merged_and_the_excess_is_counted():
    reasons = [Reason("device", str(number)) for number in range(refusal.MAX_REASONS + 5)]
    assert refusal.bounded(reasons * 2) == (*reasons[:-5], Reason("more", "There are 5 more obstacles.", 5))


def test_many_obstacles_of_one_kind_do_not_hide_another():
    reasons = [*(Reason("device", str(number)) for number in range(50)), Reason("cpu", "lesser")]
    assert reasons[-1] in refusal.bounded(reasons)


def test_the_count_of_the_excess_stays_right_from_host_to_host():
    told = refusal.bounded(Reason("device", str(number)) for number in range(refusal.MAX_REASONS + 30))
    assert refusal.bounded(told) == told
    with_another = refusal.bounded([*told, Reason("cpu", "lesser")])
    assert [reason.message for reason in with_another if reason.code == "more"] == ["There are 31 more obstacles."]
