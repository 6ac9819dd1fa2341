"""Sends an order that takes longer than one request may."""

import secrets
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from sojourn.messages.commands import OperationToken
from sojourn.model import limits
from sojourn.rpc import envelope
from sojourn.rpc.zmq_transport import Transport

R = TypeVar("R")
_ANSWER_SECONDS = 3 * limits.POLL_SECONDS


async def carry_out(transport: Transport, host: str, order: Callable[[OperationToken], envelope.Call[R]]) -> R:
    """Start an operation on the host, and poll with the same token until it has a result."""
    token = OperationToken(secrets.randbits(63))
    while not (answer := await transport.ask_migrator(host, order(token), _ANSWER_SECONDS)):
        token = replace(token, is_repeat=True)
    return answer
