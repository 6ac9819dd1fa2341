"""Reads and writes CRIU's image format: two magic numbers, and then protobuf records, each after its length."""

import struct
from collections.abc import Iterable, Iterator

_SIZE = struct.Struct("<I")
_MAGIC_BYTES = 8


def records(image: bytes) -> Iterator[bytes]:
    at = _MAGIC_BYTES
    while at < len(image):
        (size,) = _SIZE.unpack_from(image, at)
        at += _SIZE.size + size
        yield image[at - size : at]


def first_record(image: bytes) -> tuple[bytes, memoryview]:
    """Return an image's first record, and the raw data that follows it."""
    record = next(records(image))
    return record, memoryview(image)[_MAGIC_BYTES + _SIZE.size + len(record) :]


def with_records(image: bytes, bodies: Iterable[bytes]) -> bytes:
    """Return an image with the same magic numbers and these records."""
    return image[:_MAGIC_BYTES] + b"".join(_SIZE.pack(len(body)) + body for body in bodies)
