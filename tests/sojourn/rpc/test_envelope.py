"""Envelopes, and how a handler's result or error reaches the caller."""

import asyncio
import errno

import pytest
from msgspec import Raw
from msgspec.structs import replace

from sojourn.errors import ErrorKind, SojournError, TaskElsewhere, UnhandledRequest
from sojourn.messages import commands
from sojourn.model.record import TaskId
from sojourn.rpc import envelope


class Cancel(envelope.Call[float], frozen=True):
    task: TaskId


CANCEL = Cancel("k3f9.0")


def answer(outcome, **changes):
    async def handler(_sender, _request):
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    router = envelope.Router()
    router.add(Cancel, handler)
    request = envelope.decode(
        envelope.encode(replace(envelope.request(1, CANCEL), **changes)), envelope.RequestEnvelope
    )
    return envelope.result(
        CANCEL, envelope.decode(envelope.encode(asyncio.run(router.answer(None, request))), envelope.ResponseEnvelope)
    )


def test_a_request_that_the_peer_does_not_know_is_distinguished_from_one_that_it_refuses():
    with pytest.raises(SojournError) as unknown:
        answer(1.0, kind="Abort")
    # Released peers use the same words.
    assert str(unknown.value) == "A 'Abort' request is not taken from this caller."
    assert isinstance(unknown.value, UnhandledRequest)


@pytest.mark.parametrize(
    "error", [SojournError("k3f9.0 belongs to ada.", ErrorKind.REFUSED), UnhandledRequest("No."), TaskElsewhere("h2")]
)
def test_an_error_arrives_with_its_type_and_fields(error):
    response = envelope.decode(envelope.encode(envelope.failure(1, error)), envelope.ResponseEnvelope)
    with pytest.raises(SojournError) as raised:
        envelope.result(commands.Ping(), response)
    assert (type(raised.value), str(raised.value), vars(raised.value)) == (type(error), str(error), vars(error))


def test_a_field_from_a_later_release_is_ignored():
    assert answer(2.5, body=Raw(envelope.encode({"task": "k3f9.0", "added_later": 1}))) == 2.5


@pytest.mark.parametrize(
    ("outcome", "changes", "words", "kind"),
    [
        (SojournError("Not here.", ErrorKind.ELSEWHERE), {}, "^Not here.$", ErrorKind.ELSEWHERE),
        (OSError(errno.ENOSPC, "No space left", "spool"), {}, "^spool: No space left.$", ErrorKind.FAILED),
        (KeyError("x"), {}, "met a bug", ErrorKind.FAILED),
        ("not a number", {}, "malformed", ErrorKind.FAILED),
        (1.0, {"kind": "Other"}, "'Other' request is not taken", ErrorKind.REFUSED),
        (1.0, {"body": Raw(envelope.encode({"task": "../k3f9.0"}))}, "malformed", ErrorKind.FAILED),
    ],
)
def test_any_failure_reaches_the_caller_as_a_plain_error(outcome, changes, words, kind):
    with pytest.raises(SojournError, match=words) as caught:
        answer(outcome, **changes)
    assert caught.value.kind is kind


def test_an_unknown_kind_of_error_is_a_failure():
    with pytest.raises(SojournError, match="No") as caught:
        envelope.result(CANCEL, envelope.ResponseEnvelope(1, 1, error="No.", error_kind="added-later"))
    assert caught.value.kind is ErrorKind.FAILED


def test_a_message_cut_short_anywhere_is_malformed():
    data = envelope.encode(envelope.request(1, CANCEL))
    for length in range(len(data)):
        with pytest.raises(SojournError, match="malformed"):
            envelope.decode(data[:length], envelope.RequestEnvelope)


def test_too_large_a_message_is_never_sent():
    with pytest.raises(SojournError, match="exceed the limit"):
        envelope.encode(bytes(envelope.MAX_MESSAGE_BYTES))


@pytest.mark.parametrize(
    ("message", "sent_kind", "expected"),
    [
        ("h2", "elsewhere", TaskElsewhere("h2")),
        ("h2 has only 0 GPUs free.", "elsewhere", SojournError("", ErrorKind.ELSEWHERE)),
        ("A 'Abort' request is not taken from this caller.", "refused", UnhandledRequest("")),
        ("k3f9.0 belongs to ada.", "refused", SojournError("", ErrorKind.REFUSED)),
        ("In-flight connection.", "failed", SojournError("", ErrorKind.CONNECTION_IN_FLIGHT)),
        ("CRIU failed: In-flight connection (l) for 8f1.", "failed", SojournError("", ErrorKind.CONNECTION_IN_FLIGHT)),
        ("CRIU ended unexpectedly.", "failed", SojournError("", ErrorKind.CRIU)),
        ("No dump was prepared.", "failed", SojournError("")),
    ],
)
def test_an_error_of_the_first_release_gets_its_type(message, sent_kind, expected):
    with pytest.raises(SojournError) as raised:
        envelope.result(commands.Ping(), envelope.ResponseEnvelope(1, 1, error=message, error_kind=sent_kind))
    assert (type(raised.value), str(raised.value), vars(raised.value)) == (type(expected), message, vars(expected))
