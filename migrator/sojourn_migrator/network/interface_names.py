"""The names and numbers of the interfaces on the pods' network. This module imports little, so keepers can use it."""

from ipaddress import IPv4Address

from sojourn.model.record import SEGMENT_BASE, SEGMENTS

DNS_PORT = 53
POD_LINK = "eth0"  # the name of a pod's link inside the pod
# These begin the name of the host's end of a link: a pod's link, and that of a forwarder or a segment listener.
PORT_PREFIX, FORWARDER_PREFIX = "sjp", "sjp-"
BRIDGE_PREFIX, TUNNEL_PREFIX = "sjb", "sjv"
OUTSIDE_PREFIX = "sjx"  # the link that stands in for the site's network while `sojourn doctor` tests forwarding
# The firewall mark of the TCP segments with which CRIU restores a half-closed connection, and of the datagrams that the
# keeper puts back into a restored socket.
RESTORE_MARK = 0xC114
# The tunnel that receives the test packets of `sojourn doctor`, and its VXLAN number.
PROBE_TUNNEL, PROBE_SEGMENT = "sojourn0", SEGMENT_BASE + SEGMENTS + 1
# These shell patterns match all of Sojourn's links on a host.
PATTERNS = (*(f"{prefix}*" for prefix in (PORT_PREFIX, BRIDGE_PREFIX, TUNNEL_PREFIX, OUTSIDE_PREFIX)), PROBE_TUNNEL)


def mac_of(address: IPv4Address) -> bytes:
    return b"\x02\x53" + address.packed


def bridge_of(segment: int) -> str:
    return f"{BRIDGE_PREFIX}{segment:06x}"


def tunnel_of(segment: int) -> str:
    return f"{TUNNEL_PREFIX}{segment:06x}"


def forwarder_link_of(address: IPv4Address) -> str:
    return FORWARDER_PREFIX + address.packed.hex()
