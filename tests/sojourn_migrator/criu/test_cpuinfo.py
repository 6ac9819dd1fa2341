"""The real CRIU compares this machine's processor with altered descriptions of it."""

import asyncio

import pytest
from msgspec.structs import replace

from sojourn.config.schema import Config, HostRules, Local, Size
from sojourn.model.record import User
from sojourn.model.tasks import TaskSpec
from sojourn_migrator.criu import cpuinfo, image, installation
from sojourn_migrator.messages.migration import Offer
from sojourn_migrator.preflight import host_checks
from sojourn_migrator.tasks.pod import Yard

SPEC = TaskSpec("k3f9.0", None, User(1000, 1000, (), "ada"), ("spin",), "10.201.0.2/16", 0.0)
LEAF_7, HLE_AND_AVX512_PF = 9, 1 << 4 | 1 << 26  # No processor has both of these features.


@pytest.fixture(scope="module")
def yard(tmp_path_factory):
    config = Config(local=Local("h2"), hosts={"h2": HostRules(Size(0))})
    return Yard(
        tmp_path_factory.mktemp("pods"),
        config,
        installation.chosen(),
        None,
        None,
        cpuinfo.describe(installation.chosen()),
    )


def altered(yard, **changes):
    entry = yard.criu.module("images.cpuinfo_pb2").cpuinfo_entry.FromString(next(image.records(yard.processor)))
    (x86,) = entry.x86_entry
    x86.model_id = "another"
    x86.xsave_size += changes.get("more_bytes", 0)
    x86.capability[LEAF_7] = changes.get("leaf_7", x86.capability[LEAF_7])
    return image.refilled(yard.processor, [entry.SerializeToString()])


def reasons_against(yard, description):
    offer = Offer("0" * 12, SPEC, 1, 0, replace(host_checks.traits(yard), processor=description), 1, 1, b"")
    return list(host_checks.check_host(offer, yard, 0, 0, asyncio.run(host_checks.criu_objection(offer, yard))))


@pytest.mark.parametrize("changes", [{}, {"leaf_7": 0}])
def test_a_task_may_come_from_another_model_or_from_fewer_instructions(yard, changes):
    assert reasons_against(yard, altered(yard, **changes)) == []
    assert cpuinfo.kind(yard.criu, altered(yard, **changes)) == cpuinfo.kind(yard.criu, yard.processor)


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"more_bytes": -64}, "xsave size"), ({"more_bytes": 64}, "xsave size"), ({"leaf_7": HLE_AND_AVX512_PF}, "instr")],
)
def test_what_criu_would_not_restore_is_refused_beforehand(yard, changes, words):
    (reason,) = reasons_against(yard, altered(yard, **changes))
    assert reason.code == "cpu"
    assert words in reason.message
    assert "h2" in reason.message


def test_another_xsave_size_gives_the_balancer_other_flags(yard):
    ours, theirs = (cpuinfo.kind(yard.criu, one) for one in (yard.processor, altered(yard, more_bytes=-64)))
    assert not ours <= theirs
    assert not theirs <= ours


@pytest.mark.parametrize("description", [b"", b"nonsense", bytes(1 << 20)], ids=len)
def test_without_a_valid_description_the_check_is_left_to_the_restore(yard, description):
    assert reasons_against(yard, description) == []


def test_a_criu_that_fails_describes_nothing(yard, caplog):
    assert cpuinfo.describe(replace(yard.criu, command=("false",))) == b""
    assert "cannot describe" in caplog.text
    assert cpuinfo.kind(yard.criu, b"") == frozenset()
