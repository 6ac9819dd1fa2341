"""What a host that has only a token may ask of the balancer. As in `messages`, the names are the wire protocol."""

from sojourn.membership.members import Member
from sojourn.messages.commands import Offset
from sojourn.model.record import HostName, PublicKey, Record
from sojourn.rpc.envelope import Call


class JoinTerms(Record, frozen=True):
    balancer: HostName
    listed: tuple[Member, ...]  # in the balancer's file
    # The keys of [network] that all hosts must agree on.
    range: str
    port: int
    mtu: int
    bundle_digest: str | None = None  # SHA-256, if the balancer's host has a bundle of its CRIU


class Apply(Call[JoinTerms], frozen=True):
    """Changes nothing. It is refused if a member with another key has the name."""

    host: HostName
    migrator: PublicKey | None  # if the host has one yet


class Fetch(Call[bytes], frozen=True):
    """A part of the bundle; empty at its end."""

    offset: Offset


class Enrol(Call[bool], frozen=True):
    """It can be repeated. False means that the keys are revoked, so the host needs new ones."""

    host: HostName
    migrator: PublicKey
    monitor: PublicKey
