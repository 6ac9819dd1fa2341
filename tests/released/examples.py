"""Makes a record in which every field has a value of its own, and never its default, so that a lost field shows."""

import itertools
import re
import types
import typing
from enum import Enum

import msgspec
from zmq.utils import z85

_numbers = itertools.count(2)


def key(number):
    """Return a CURVE key that guards nothing."""
    return z85.encode(bytes([number % 256]) * 32).decode()


def example(kind, name="value", default=None):
    origin, parts, number = typing.get_origin(kind), typing.get_args(kind), next(_numbers)
    if origin is typing.Annotated:
        return _within(parts[0], parts[1], name, default, number)
    if origin is typing.Literal:
        return next(part for part in reversed(parts) if part != default)
    if origin in (typing.Union, types.UnionType):
        return example(parts[0], name, default)
    if origin is dict:
        return {example(parts[0], name): example(parts[1], name)}
    if origin:
        return origin(example(part, name) for part in parts if part is not ...)
    if issubclass(kind, msgspec.Struct):
        return kind(**{one.name: example(one.type, one.name, one.default) for one in msgspec.structs.fields(kind)})
    if issubclass(kind, Enum):
        return next(member for member in reversed(kind) if member != default)
    text = f"{name}-{number}"
    return {bool: default is not True, int: 1000 + number, float: number + 0.5, str: text, bytes: text.encode()}[kind]


def _within(kind, limits, name, default, number):
    if limits.pattern:
        candidates = (f"h{number}", f"k{number}.0", f"{number:012x}", f"{number:032x}", key(number), "10.201.0.7")
        return next(text for text in candidates if re.search(limits.pattern, text))
    value = example(kind, name, default)
    if kind in (int, float):
        least, most = limits.ge or 0, limits.le or limits.lt
        return kind(most - 1 if most and value + least >= most else value + least)
    return value
