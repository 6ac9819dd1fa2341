"""Encodes and parses the tokens with which hosts join the cluster."""

import base64
import binascii
import re
import struct
import zlib
from contextlib import suppress
from ipaddress import IPv6Address

import zmq
from zmq.utils import z85

from sojourn.errors import ErrorKind, SojournError
from sojourn.membership.addresses import OnlyIPv6
from sojourn.membership.members import Identity
from sojourn.model.record import Record

FORMAT_VERSION = 1
MAX_CHARACTERS = 1000
_FIXED, _CHECKSUM = struct.Struct("!32s32sQ"), struct.Struct("!I")


class Token(Record, frozen=True):
    """Lets a host join. It has the balancer's address and key, and a secret key that is accepted for a while."""

    address: str
    balancer_key: str
    secret: str
    expires_at: int  # This is only for messages. The balancer decides by its own clock when the token expires.

    @property
    def identity(self) -> Identity:
        return Identity(zmq.curve_public(self.secret.encode()).decode(), self.secret)

    @property
    def text(self) -> str:
        """Encode the token in letters and digits alone, so that neither a shell nor a double click splits it."""
        body = _FIXED.pack(z85.decode(self.balancer_key), z85.decode(self.secret), self.expires_at)
        body += self.address.encode()
        encoded = base64.b32encode(body + _CHECKSUM.pack(zlib.crc32(body))).decode()
        return f"sojourn{FORMAT_VERSION}x{encoded.rstrip('=').lower()}"


def check_address(address: str) -> None:
    with suppress(ValueError):
        raise OnlyIPv6(str(IPv6Address(address.removeprefix("[").partition("]")[0])))
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}", address):
        raise SojournError("The address must be a host's name or its IPv4 address, with no port.", ErrorKind.USAGE)


def parse(text: str) -> Token:
    """Decode a token as it was pasted, even in quotes, broken over lines, or with the command in front of it.

    The token is a secret, so no error message repeats it.
    """
    compact = re.sub(r"[\s\\'\"\ufeff]", "", text[:MAX_CHARACTERS]).lower()
    if not (match := re.search(r"sojourn([0-9]{1,4})x(.*)", compact)):
        raise SojournError("That is not a token. `sojourn token`, as root on a member, makes one.", ErrorKind.USAGE)
    if int(match[1]) != FORMAT_VERSION:
        problem = f"The token is of format {match[1]}, from another Sojourn; this one reads {FORMAT_VERSION}."
        raise SojournError(problem, ErrorKind.USAGE)
    try:
        decoded = base64.b32decode(match[2] + "=" * (-len(match[2]) % 8), casefold=True)
        body = decoded[: -_CHECKSUM.size]
        if decoded[len(body) :] != _CHECKSUM.pack(zlib.crc32(body)):
            raise ValueError
        balancer_key, secret, expires_at = _FIXED.unpack_from(body)
        address = body[_FIXED.size :].decode()
    except (binascii.Error, ValueError, struct.error):
        raise SojournError("The token is cut short or mistyped. Copy all of it.", ErrorKind.USAGE) from None
    check_address(address)
    return Token(address, z85.encode(balancer_key).decode(), z85.encode(secret).decode(), expires_at)
