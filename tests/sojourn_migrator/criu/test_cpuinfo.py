"""Real CRIU judges this machine's processor against altered descriptions of it."""

import asyncio

import pytest
from msgspec.structs import replace

from sojourn.config.schema import Config, HostSection, LocalSection, Size
from sojourn.model.record import User
from sojourn.model.tasks import TaskSpec
from sojourn_migrator.criu import cpuinfo, image, installation
from sojourn_migrator.messages.migration import Offer
from sojourn_migrator.preflight import host_checks
from sojourn_migrator.tasks.environment import PodEnvironment

SPEC = TaskSpec("k3f9.0", None, User(1000, 1000, (), "ada"), ("spin",), "10.201.0.2/16", 0.0)
LEAF_7, HLE_AND_AVX512_PF = 9, 1 << 4 | 1 << 26  # no processor has both


@pytest.fixture(scope="module")
def checks(tmp_path_factory):
    config = Config(local=LocalSection("h2"), hosts={"h2": HostSection(Size(0))})
    environment = PodEnvironment(tmp_path_factory.mktemp("pods"), lambda: config, installation.chosen(), None, None)
    return host_checks.HostChecks(environment, cpuinfo.describe(environment.criu), lambda: 0)


def altered(checks, **changes):
    entry = (
        installation.chosen()
        .module("images.cpuinfo_pb2")
        .cpuinfo_entry.FromString(next(image.records(checks.properties.criu_cpuinfo)))
    )
    (x86,) = entry.x86_entry
    x86.model_id = "another"
    x86.xsave_size += changes.get("more_bytes", 0)
    x86.capability[LEAF_7] = changes.get("leaf_7", x86.capability[LEAF_7])
    return image.with_records(checks.properties.criu_cpuinfo, [entry.SerializeToString()])


def reasons_against(checks, description):
    offer = Offer("0" * 12, SPEC, 1, 0, replace(checks.properties, criu_cpuinfo=description), 1, 1, b"")
    return list(checks.refusals(offer, 0, 0, asyncio.run(checks.cpu_incompatibility(offer))))


@pytest.mark.parametrize("changes", [{}, {"leaf_7": 0}])
def test_a_task_may_come_from_another_model_or_from_fewer_instructions(checks, changes):
    assert reasons_against(checks, altered(checks, **changes)) == []
    assert cpuinfo.xsave_flags(installation.chosen(), altered(checks, **changes)) == cpuinfo.xsave_flags(
        installation.chosen(), checks.properties.criu_cpuinfo
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"more_bytes": -64}, "xsave size"), ({"more_bytes": 64}, "xsave size"), ({"leaf_7": HLE_AND_AVX512_PF}, "instr")],
)
def test_what_criu_would_not_restore_is_refused_beforehand(checks, changes, words):
    (reason,) = reasons_against(checks, altered(checks, **changes))
    assert reason.code == "cpu"
    assert words in reason.message
    assert "h2" in reason.message


def test_another_xsave_size_gives_the_balancer_other_flags(checks):
    ours, theirs = (
        cpuinfo.xsave_flags(installation.chosen(), one)
        for one in (checks.properties.criu_cpuinfo, altered(checks, more_bytes=-64))
    )
    assert not ours <= theirs
    assert not theirs <= ours


@pytest.mark.parametrize("description", [b"", b"nonsense", bytes(1 << 20)], ids=len)
def test_without_a_valid_description_the_check_is_left_to_the_restore(checks, description):
    assert reasons_against(checks, description) == []


def test_a_criu_that_fails_describes_nothing(checks, caplog):
    assert cpuinfo.describe(replace(installation.chosen(), command=("false",))) == b""
    assert "cannot describe" in caplog.text
    assert cpuinfo.xsave_flags(installation.chosen(), b"") == frozenset()
