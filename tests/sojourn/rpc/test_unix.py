"""Requests over a Unix socket pair."""

import asyncio
import functools
import os
import socket
from contextlib import asynccontextmanager

import pytest

from sojourn.errors import ErrorKind, SojournError
from sojourn.rpc import envelope, unix
from sojourn.rpc.versions import COMMANDS, Versions

LONG_SECONDS = 20.0


class Echo(envelope.Call[str], frozen=True):
    text: str


def in_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@asynccontextmanager
async def connected(serving=COMMANDS, calling=COMMANDS, **delays):
    """Yield a channel, the task that serves it, and the caller's raw writer.

    The server echoes a text that is a key of `delays` only once that key's event is set.
    """

    async def echo(_sender, request):
        if request.text in delays:
            await delays[request.text].wait()
        return request.text

    router = envelope.Router()
    router.add(Echo, echo)
    near, far = [await asyncio.open_unix_connection(sock=end) for end in socket.socketpair()]
    server = asyncio.create_task(unix.serve(router, None, *far, speaks=serving))
    client = unix.UnixChannel("The keeper", *near, calling)
    try:
        yield client, server, near[1]
    finally:
        client.close()
        await asyncio.wait([server], timeout=LONG_SECONDS)


@in_a_loop
async def test_many_requests_at_once_each_get_their_own_reply():
    async with connected() as (client, _, _):
        texts = [str(number) * 1000 for number in range(3 * unix.MAX_OPEN_REQUESTS)]
        assert await asyncio.gather(*(client.call(Echo(text), LONG_SECONDS) for text in texts)) == texts
        assert client.peer_pid == os.getpid()


@in_a_loop
async def test_a_late_reply_is_not_taken_for_the_next():
    late = asyncio.Event()
    async with connected(late=late) as (client, _, _):
        with pytest.raises(SojournError, match="The keeper did not answer") as caught:
            await client.call(Echo("late"), 0.05)
        assert caught.value.kind is ErrorKind.UNANSWERED
        late.set()
        assert await client.call(Echo("next"), LONG_SECONDS) == "next"


@in_a_loop
async def test_when_the_other_end_goes_the_caller_learns_whether_it_may_have_acted():
    async with connected(held=asyncio.Event()) as (client, server, _):
        held = asyncio.create_task(client.call(Echo("held"), LONG_SECONDS))
        await client.call(Echo("quick"), LONG_SECONDS)
        server.cancel()
        for call, kind in (
            (held, ErrorKind.UNANSWERED),
            (client.call(Echo("after"), LONG_SECONDS), ErrorKind.UNREACHABLE),
        ):
            with pytest.raises(SojournError, match="The keeper has ended") as caught:
                await call
            assert caught.value.kind is kind


@pytest.mark.parametrize(
    "data", [envelope.LENGTH.pack(envelope.MAX_MESSAGE_BYTES + 1), envelope.LENGTH.pack(4) + b"junk"]
)
@in_a_loop
async def test_an_oversized_or_malformed_message_ends_the_connection(data):
    async with connected() as (client, server, writer):
        writer.write(data)
        await asyncio.wait_for(client.closed.wait(), LONG_SECONDS)
        assert await server is None


@in_a_loop
async def test_an_older_and_a_newer_end_settle_on_a_common_version_or_say_that_there_is_none():
    oldest, middle, newest = (Versions("keeper protocol", first, first + 1) for first in (1, 2, 3))
    for ends in ((oldest, middle), (middle, oldest), (middle, newest)):
        async with connected(*ends) as (client, _, _):
            assert await asyncio.gather(*(client.call(Echo(text), LONG_SECONDS) for text in "ab")) == ["a", "b"]
    for ends, words in (((oldest, newest), "Version 3 .* 1 to 2"), ((newest, oldest), "Version 2 .* 3 to 4")):
        async with connected(*ends) as (client, _, _):
            with pytest.raises(SojournError, match=f"{words}. Upgrade the older"):
                await client.call(Echo("a"), LONG_SECONDS)
