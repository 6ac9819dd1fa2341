"""Gives types to the errors of a daemon or keeper of version 0.1, which tells four kinds apart only by their text.

This is the one place that reads a message. Those texts can no longer change, and later versions send the type.
"""

import re

from sojourn.errors import ErrorKind, SojournError, TaskElsewhere, UnhandledRequest
from sojourn.model.record import HOST_PATTERN


def typed_error(message: str, kind: ErrorKind) -> SojournError:
    if kind is ErrorKind.ELSEWHERE and re.match(HOST_PATTERN, message):
        return TaskElsewhere(message)
    if kind is ErrorKind.REFUSED and message.endswith("request is not taken from this caller."):
        return UnhandledRequest(message)
    if kind is ErrorKind.FAILED and "In-flight connection" in message:
        return SojournError(message, ErrorKind.CONNECTION_IN_FLIGHT)
    return SojournError(message, ErrorKind.CRIU if kind is ErrorKind.FAILED and message.startswith("CRIU") else kind)
