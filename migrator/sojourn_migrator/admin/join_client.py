"""The side of a host that has only a token, in its talk with the balancer."""

import asyncio
import hashlib
import logging
import time
from contextlib import closing, suppress
from typing import TypeVar

from sojourn.config import paths
from sojourn.errors import ErrorKind, SojournError
from sojourn.membership.members import Member, Members, Role
from sojourn.membership.tokens import Token
from sojourn.messages import joining
from sojourn.rpc import envelope, pending_calls
from sojourn.rpc.zmq_transport import BALANCER_PORT, Transport
from sojourn.text import format_duration
from sojourn_migrator.admin import criu_bundle

R = TypeVar("R")
_ANSWER_SECONDS, _GREETING_SECONDS = 30.0, 3.0
pending_calls.log.addHandler(logging.NullHandler())  # that is for daemons: a command says why it has failed


class NotLetIn(SojournError):
    pass


def ask(token: Token, question: envelope.Call[R]) -> R:
    return asyncio.run(_ask(token, question))


def fetch_bundle(token: Token, digest: str) -> bytes:
    data = bytearray()
    while len(data) <= criu_bundle.MAX_BYTES and (part := ask(token, joining.Fetch(len(data)))):
        data += part
    if hashlib.sha256(data).hexdigest() != digest:
        raise SojournError("The cluster's CRIU was replaced while it was being fetched. Run the command again.")
    return bytes(data)


async def _ask(token: Token, question: envelope.Call[R]) -> R:
    """Only the holder of the token's balancer key can finish the handshake."""
    wire = Transport(token.identity, Members(paths.MEMBERS_FILE))
    try:
        balancer = Member("balancer", Role.BALANCER, token.balancer_key, token.address)
        return await wire.call(balancer, BALANCER_PORT, question, _ANSWER_SECONDS)
    except SojournError as error:
        raise await _diagnosis(token, error) if error.is_unanswered else error from None
    finally:
        wire.close()


async def _diagnosis(token: Token, error: SojournError) -> SojournError:
    """CURVE gives no reason for a refusal."""
    if error.kind is ErrorKind.UNANSWERED:
        return SojournError(f"The balancer at {token.address} stopped answering. Run the command again.", error.kind)
    if (late_seconds := time.time() - token.expires_at) > 0:
        problem = f"The token expired {format_duration(late_seconds)} ago."
    elif await _greets(token.address):
        problem = f"{token.address} does not take the token: it was withdrawn, or another balancer is there now."
    else:
        return SojournError(
            f"Nothing answers on TCP port {BALANCER_PORT} of {token.address}. Check the balancer and the firewalls, "
            "or make a token for another address with `sojourn token --address`.",
            ErrorKind.UNREACHABLE,
        )
    return NotLetIn(f"{problem} `sojourn token`, as root on a member, makes a new one.", ErrorKind.REFUSED)


async def _greets(address: str) -> bool:
    """ZeroMQ speaks first. An open port would prove nothing: the kernel accepts for a balancer that has stopped."""
    with suppress(OSError):
        async with asyncio.timeout(_GREETING_SECONDS):
            reader, writer = await asyncio.open_connection(address, BALANCER_PORT)
            with closing(writer):
                return await reader.read(1) == b"\xff"
    return False
