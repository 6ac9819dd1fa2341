"""Finds a task's UDP exchanges with the site on unconnected sockets, which only the host's conntrack table shows."""

import socket
from collections.abc import Iterator, Mapping
from ipaddress import IPv4Address, IPv4Interface

from pyroute2 import Conntrack
from pyroute2.netlink.nfnetlink.nfctsocket import NFCTAttrTuple

from sojourn.model.reasons import Reason, ReasonCode
from sojourn_migrator.network import interface_names
from sojourn_migrator.network.overlay import in_new_thread

_SEEN_REPLY = 0x2


def obstacles(address: str, holders: Mapping[int, str]) -> Iterator[Reason]:
    """Yield an obstacle for each UDP flow to the site that has had a reply. This function blocks.

    `holders` has the phrase that names the process of each unconnected socket, by local port.
    """
    own = IPv4Interface(address)

    def answered() -> list[tuple[int, str, int]]:
        with Conntrack() as table:
            # Let the kernel filter the entries. Decoding all those of a busy host would add seconds to the freeze.
            entries = table.dump_entries(tuple_orig=NFCTAttrTuple(saddr=str(own.ip), proto=socket.IPPROTO_UDP))
            flows = (entry.tuple_orig for entry in entries if entry.status & _SEEN_REPLY)
            ours = (flow for flow in flows if (flow.proto, flow.saddr) == (socket.IPPROTO_UDP, str(own.ip)))
            return [(flow.sport, flow.daddr, flow.dport) for flow in ours]

    for port, peer, peer_port in in_new_thread(answered) if holders else ():
        if port in holders and peer_port != interface_names.DNS_PORT and IPv4Address(peer) not in own.network:
            problem = f"{holders[port]} has a UDP exchange with {peer} port {peer_port}, which would break."
            remedy = "The task can move once that is closed, or two minutes idle."
            yield Reason(ReasonCode.OUTSIDE_CONNECTION, f"{problem} {remedy}")
