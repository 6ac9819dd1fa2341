"""Reads and sets the socket options that CRIU drops. An option is saved if it differs from that of a new socket.

CRIU itself keeps the buffers' sizes and locks, the timeouts, SO_PRIORITY, SO_RCVLOWAT, SO_MARK, SO_REUSEADDR,
SO_DONTROUTE, SO_NO_CHECK, SO_BROADCAST, SO_KEEPALIVE, SO_OOBINLINE, SO_LINGER, the bound device, the filter,
IPV6_V6ONLY, IPV6_RECVPKTINFO, TCP_NODELAY, TCP_CORK and TCP's keepalive times.
"""

import socket
import struct
from contextlib import suppress
from typing import Literal, NamedTuple

from sojourn.errors import SojournError, explain
from sojourn_migrator.supplements.sockets import access, checks
from sojourn_migrator.supplements.sockets.access import INTERNET, Option

TcpStage = Literal["unconnected", "connected", "closed"]  # A TCP listener counts as unconnected.
Values = list[tuple[str, bytes]]  # pairs of an option's name and its value
_MAX_BYTES = {"IP_OPTIONS": 40, "TCP_CONGESTION": 16, "TCP_FASTOPEN_KEY": 32}  # Other options fit in 8 bytes.
_HEADER_BYTES = 1024  # the size of the buffer for an IPv6 extension header


def _level(level: int, **numbers: int) -> dict[str, Option]:
    return {name: (level, number) for name, number in numbers.items()}


# fmt: off
_OF_ALL = _level(
    socket.SOL_SOCKET, SO_DEBUG=1, SO_TIMESTAMP=29, SO_TIMESTAMPNS=35, SO_TIMESTAMP_NEW=63,
    SO_TIMESTAMPNS_NEW=64, SO_TIMESTAMPING=37, SO_RXQ_OVFL=40, SO_WIFI_STATUS=41, SO_PEEK_OFF=42, SO_NOFCS=43,
    SO_LOCK_FILTER=44, SO_SELECT_ERR_QUEUE=45, SO_BUSY_POLL=46, SO_MAX_PACING_RATE=47, SO_TXTIME=61,
    SO_PREFER_BUSY_POLL=69, SO_RESERVE_MEM=73, SO_TXREHASH=74, SO_RCVMARK=75, SO_RCVPRIORITY=82,
)
_OF_UNIX = _level(socket.SOL_SOCKET, SO_PASSPIDFD=76, SO_PASSRIGHTS=83)
_OF_IP = _level(
    socket.SOL_IP, IP_OPTIONS=4, IP_RECVOPTS=6, IP_RETOPTS=7, IP_MTU_DISCOVER=10, IP_RECVERR=11, IP_RECVTTL=12,
    IP_RECVTOS=13, IP_PASSSEC=18, IP_TRANSPARENT=19, IP_RECVORIGDSTADDR=20, IP_MINTTL=21, IP_CHECKSUM=23,
    IP_BIND_ADDRESS_NO_PORT=24, IP_RECVFRAGSIZE=25, IP_RECVERR_RFC4884=26, IP_MULTICAST_LOOP=34, IP_MULTICAST_ALL=49,
    IP_UNICAST_IF=50, IP_LOCAL_PORT_RANGE=51,
)
_OF_IP_DATAGRAMS = _level(socket.SOL_IP, IP_MULTICAST_IF=32, IP_MULTICAST_TTL=33)
_HEADERS = _level(socket.IPPROTO_IPV6, IPV6_HOPOPTS=54, IPV6_RTHDRDSTOPTS=55, IPV6_RTHDR=57, IPV6_DSTOPTS=59)
_OF_IPV6 = _HEADERS | _level(socket.SOL_IP, IP_TOS=1, IP_TTL=2, IP_PKTINFO=8) | _level(
    socket.IPPROTO_IPV6, IPV6_2292PKTINFO=2, IPV6_2292HOPOPTS=3, IPV6_2292DSTOPTS=4, IPV6_2292RTHDR=5,
    IPV6_2292HOPLIMIT=8, IPV6_FLOWINFO=11, IPV6_UNICAST_HOPS=16, IPV6_MULTICAST_LOOP=19, IPV6_MTU_DISCOVER=23,
    IPV6_RECVERR=25, IPV6_MULTICAST_ALL=29, IPV6_RECVERR_RFC4884=31, IPV6_FLOWINFO_SEND=33, IPV6_RECVHOPLIMIT=51,
    IPV6_RECVHOPOPTS=53, IPV6_RECVRTHDR=56, IPV6_RECVDSTOPTS=58, IPV6_RECVPATHMTU=60, IPV6_DONTFRAG=62,
    IPV6_RECVTCLASS=66, IPV6_TCLASS=67, IPV6_AUTOFLOWLABEL=70, IPV6_ADDR_PREFERENCES=72, IPV6_MINHOPCOUNT=73,
    IPV6_RECVORIGDSTADDR=74, IPV6_UNICAST_IF=76, IPV6_RECVFRAGSIZE=77,
)
_OF_IPV6_DATAGRAMS = _level(socket.IPPROTO_IPV6, IPV6_MULTICAST_IF=17, IPV6_MULTICAST_HOPS=18)
_OF_CONNECTIONS = _level(socket.SOL_SOCKET, SO_REUSEPORT=15)  # CRIU keeps this for other sockets.
_OF_TCP = _level(
    socket.SOL_TCP, TCP_SYNCNT=7, TCP_LINGER2=8, TCP_DEFER_ACCEPT=9, TCP_CONGESTION=13, TCP_THIN_LINEAR_TIMEOUTS=16,
    TCP_USER_TIMEOUT=18, TCP_NOTSENT_LOWAT=25, TCP_SAVE_SYN=27, TCP_INQ=36, TCP_TX_DELAY=37, TCP_RTO_MAX_MS=44,
    TCP_RTO_MIN_US=45, TCP_DELACK_MAX_US=46,
)
# These options can no longer be set on a connection.
_FAST_OPEN = _level(
    socket.SOL_TCP, TCP_FASTOPEN=23, TCP_FASTOPEN_CONNECT=30, TCP_FASTOPEN_KEY=33, TCP_FASTOPEN_NO_COOKIE=34,
)
# After an attempt to connect, these options show the kernel's own changing estimates.
_BEFORE_CONNECTING = _FAST_OPEN | _level(socket.SOL_SOCKET, SO_INCOMING_CPU=49) | _level(
    socket.SOL_TCP, TCP_MAXSEG=2, TCP_WINDOW_CLAMP=10, TCP_QUICKACK=12,
)
_BY_STAGE = {"unconnected": _BEFORE_CONNECTING, "connected": _OF_CONNECTIONS, "closed": _OF_CONNECTIONS | _FAST_OPEN}
_OF_UDP = _level(socket.SOL_UDP, UDP_CORK=1, UDP_NO_CHECK6_TX=101, UDP_NO_CHECK6_RX=102, UDP_SEGMENT=103, UDP_GRO=104)
_OF_UDPLITE = _level(socket.IPPROTO_UDPLITE, UDPLITE_SEND_CSCOV=10, UDPLITE_RECV_CSCOV=11)
_OF_NETLINK = _level(socket.SOL_SOCKET, SO_PASSPIDFD=76) | _level(
    checks.SOL_NETLINK, NETLINK_PKTINFO=3, NETLINK_BROADCAST_ERROR=4, NETLINK_NO_ENOBUFS=5, NETLINK_LISTEN_ALL_NSID=8,
    NETLINK_CAP_ACK=10, NETLINK_EXT_ACK=11, NETLINK_GET_STRICT_CHK=12,
)
# fmt: on
# CRIU keeps these two options, but fails on a message to which they add control data.
_CREDENTIALS = _level(socket.SOL_SOCKET, SO_PASSCRED=socket.SO_PASSCRED, SO_PASSSEC=socket.SO_PASSSEC)
NUMBERS = (
    (_OF_ALL | _OF_UNIX | _OF_IP | _OF_IP_DATAGRAMS | _OF_IPV6 | _OF_IPV6_DATAGRAMS | _OF_TCP | _BEFORE_CONNECTING)
    | (_OF_CONNECTIONS | _OF_UDP | _OF_UDPLITE | _OF_NETLINK | _CREDENTIALS)
)  # fmt: skip
_CLOSED, _LISTENING, _TCP_INFO = 7, 10, struct.Struct("B59xI")


class Defaults(NamedTuple):
    """Holds the option values, and the memory for options, that a new socket of one kind has."""

    values: tuple[tuple[str, int, int, int, bytes], ...]  # each option's name, level, number, size and value
    option_bytes: int


def stage_of(handle: socket.socket) -> TcpStage:
    """Return the stage of a TCP socket. An attempt to connect leaves a path MTU behind, even if it fails."""
    state, path_mtu = _TCP_INFO.unpack(handle.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _TCP_INFO.size))
    if state == _CLOSED:
        return "closed" if path_mtu else "unconnected"
    return "unconnected" if state == _LISTENING else "connected"


def _table(new: socket.socket, stage: TcpStage | None) -> dict[str, Option]:
    if new.family not in INTERNET:
        return _OF_ALL | {socket.AF_UNIX: _OF_UNIX, socket.AF_NETLINK: _OF_NETLINK}.get(new.family, {})
    is_ipv6 = new.family == socket.AF_INET6
    table = _OF_IP | (_OF_IPV6 if is_ipv6 else {}) | _OF_ALL
    if stage:
        return table | _OF_TCP | _BY_STAGE[stage]
    return table | _OF_IP_DATAGRAMS | (_OF_IPV6_DATAGRAMS if is_ipv6 else {}) | _OF_UDP | _OF_UDPLITE


def _size(name: str) -> int:
    return _HEADER_BYTES if name in _HEADERS else _MAX_BYTES.get(name, 8)


def read_defaults(new: socket.socket, stage: TcpStage | None) -> Defaults:
    values = []
    for name, option in _table(new, stage).items():
        with suppress(OSError):  # This kernel or this kind of socket lacks the option.
            values.append((name, *option, _size(name), new.getsockopt(*option, _size(name))))
    return Defaults(tuple(values), access.memory(new).options)


def changed(handle: socket.socket, defaults: Defaults) -> Values:
    get, rows = handle.getsockopt, defaults.values
    return [(name, now) for name, level, number, size, default in rows if (now := get(level, number, size)) != default]


def put(handle: socket.socket, values: Values) -> None:
    """Set the options that do not have their values yet. Keep SO_PRIORITY, which setting IP_TOS would change."""
    priority = handle.getsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY)
    for name, wanted in values:
        try:
            if handle.getsockopt(*NUMBERS[name], _size(name)) != wanted:
                handle.setsockopt(*NUMBERS[name], wanted)
        except OSError as error:
            raise SojournError(f"A socket's option {name} could not be set: {explain(error)}.") from None
    if handle.getsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY) != priority:
        handle.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, priority)


def neutralize(handle: socket.socket, neutral: dict[str, int]) -> Values:
    """Give options neutral values that CRIU can handle. Return the former values of those that were changed."""
    former = []
    for name, wanted in neutral.items():
        if access.int_option(handle, NUMBERS[name]) != wanted:
            former.append((name, handle.getsockopt(*NUMBERS[name], _size(name))))
            handle.setsockopt(*NUMBERS[name], wanted)
    return former
