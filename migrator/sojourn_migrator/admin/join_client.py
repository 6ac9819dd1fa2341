"""Talks to the balancer on behalf of a joining host, which has no keys yet and authenticates with a token."""

import asyncio
import hashlib
import logging
import socket
import time
from contextlib import closing, suppress
from typing import TypeVar

from sojourn.config import paths
from sojourn.errors import ErrorKind, SojournError
from sojourn.membership import addresses
from sojourn.membership.members import Member, Members, Role
from sojourn.membership.tokens import Token
from sojourn.messages import joining
from sojourn.rpc import envelope, pending_calls
from sojourn.rpc.zmq_transport import BALANCER_PORT, Transport
from sojourn.text import format_duration
from sojourn_migrator.admin import criu_bundle

R = TypeVar("R")
_ANSWER_SECONDS, _GREETING_SECONDS = 30.0, 3.0
# That log is meant for daemons. A command prints its own error message instead.
pending_calls.log.addHandler(logging.NullHandler())


class TokenRejected(SojournError):
    """The balancer did not accept the token, because it has expired, was withdrawn, or is for another balancer."""


def call(token: Token, request: envelope.Call[R]) -> R:
    """Send one request to the balancer that the token names, and return the reply."""
    try:
        addresses.resolve_with_route(token.address)
    except SojournError as error:
        raise SojournError(
            f"{error} `sojourn token --address` makes a token for another address.", error.kind
        ) from None
    return asyncio.run(_call(token, request))


def fetch_bundle(token: Token, digest: str) -> bytes:
    data = bytearray()
    while len(data) <= criu_bundle.MAX_BYTES and (part := call(token, joining.FetchBundle(len(data)))):
        data += part
    if hashlib.sha256(data).hexdigest() != digest:
        raise SojournError("The cluster's CRIU was replaced while it was being fetched. Run the command again.")
    return bytes(data)


async def _call(token: Token, request: envelope.Call[R]) -> R:
    """Make the call. Only the balancer whose public key is in the token can complete the CURVE handshake."""
    balancer = Member("balancer", Role.BALANCER, token.balancer_key, token.address)
    with closing(Transport(token.identity, Members(paths.MEMBERS_FILE))) as transport:
        try:
            return await transport.call(balancer, BALANCER_PORT, request, _ANSWER_SECONDS)
        except SojournError as error:
            raise await _diagnose(token, error) if error.is_unanswered else error from None


async def _diagnose(token: Token, error: SojournError) -> SojournError:
    """Work out why a request got no answer, since CURVE gives no reason when it refuses a client."""
    if error.kind is ErrorKind.UNANSWERED:
        return SojournError(f"The balancer at {token.address} stopped answering. Run the command again.", error.kind)
    if (late_seconds := time.time() - token.expires_at) > 0:
        problem = f"The token expired {format_duration(late_seconds)} ago."
    elif await _sends_greeting(token.address):
        problem = f"{token.address} rejects the token: it was withdrawn, or another balancer is there now."
    else:
        problem = f"Nothing answers on TCP port {BALANCER_PORT} of {token.address}."
        alternative = "make a token for another address with `sojourn token --address`"
        advice = f"Check the balancer and the firewalls with `sojourn doctor` there, or {alternative}."
        return SojournError(f"{problem} {advice}", ErrorKind.UNREACHABLE)
    return TokenRejected(f"{problem} `sojourn token`, as root on a member, makes a new one.", ErrorKind.REFUSED)


async def _sends_greeting(address: str) -> bool:
    """Return whether a running balancer is at the address, by waiting for the first byte of ZeroMQ's greeting.

    An open port would prove nothing, because the kernel accepts connections even for a stopped process.
    """
    with suppress(OSError):
        async with asyncio.timeout(_GREETING_SECONDS):
            reader, writer = await asyncio.open_connection(address, BALANCER_PORT, family=socket.AF_INET)
            with closing(writer):
                return await reader.read(1) == b"\xff"
    return False
