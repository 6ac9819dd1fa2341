"""The requests that `sojourn join` sends to the balancer, from a host that has a token and is not a member yet."""

from sojourn.membership.members import Member
from sojourn.messages.commands import Offset
from sojourn.model.record import HostName, PublicKey, Record
from sojourn.rpc.envelope import Call


class JoinTerms(Record, frozen=True):
    """The reply to `GetJoinTerms`: what a new host needs to know in order to set itself up."""

    balancer: HostName
    listed: tuple[Member, ...]  # The entries of the balancer's members file, without revoked keys.
    # The keys of [network] that all hosts must agree on.
    range: str
    port: int
    mtu: int
    bundle_digest: str | None = None  # The SHA-256 of the CRIU bundle, if the balancer's host has one.


class GetJoinTerms(Call[JoinTerms], frozen=True):
    """A joining host asks the balancer for the cluster's settings, which the reply contains.

    The request changes nothing. It is refused if a member with another key already has the host's name.
    """

    wire_name = "Apply"

    host: HostName
    migrator: PublicKey | None  # The key of the host's migrator, if the host has made one yet.


class FetchBundle(Call[bytes], frozen=True):
    """A joining host asks the balancer for a part of the CRIU bundle. The reply is empty at the bundle's end."""

    wire_name = "Fetch"

    offset: Offset


class Enrol(Call[bool], frozen=True):
    """A joining host asks the balancer to add its daemons' keys to the roster. The request can be repeated.

    The reply is true if the host has joined. False means that the keys are revoked, so the host needs new ones.
    """

    host: HostName
    migrator: PublicKey
    monitor: PublicKey
