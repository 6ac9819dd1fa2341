"""What things on the pods' network are called. It imports little, so a keeper can use it."""

from ipaddress import IPv4Address

from sojourn.model.record import SEGMENT_BASE, SEGMENTS

DNS_PORT = 53
POD_LINK = "eth0"  # as the pod sees it
PORT_PREFIX, DOCK_PREFIX = "sjp", "sjp-"  # the host's end of a pod's link, and of a `forward`'s
BRIDGE_PREFIX, TUNNEL_PREFIX = "sjb", "sjv"
# CRIU marks the segments that restore a half-closed connection so, and the keeper the datagrams that it puts back.
RESTORE_MARK = 0xC114
PROBE_TUNNEL, PROBE_SEGMENT = "sojourn0", SEGMENT_BASE + SEGMENTS + 1


def mac_of(address: IPv4Address) -> bytes:
    return b"\x02\x53" + address.packed


def bridge_of(segment: int) -> str:
    return f"{BRIDGE_PREFIX}{segment:06x}"


def tunnel_of(segment: int) -> str:
    return f"{TUNNEL_PREFIX}{segment:06x}"


def dock_of(address: IPv4Address) -> str:
    return DOCK_PREFIX + address.packed.hex()
