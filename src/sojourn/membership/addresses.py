"""Finds a host's IPv4 address. Hosts cannot reach each other over IPv6, so this also says when a host has only that."""

import ipaddress
import socket
from contextlib import suppress

from sojourn.errors import ErrorKind, SojournError

IPV4_ONLY = "Sojourn's hosts reach each other over IPv4 only."
OUTSIDE_ADDRESS = "203.0.113.1"  # used only to look up the default route; nothing is sent there


class OnlyIPv6(SojournError):
    """A host is known only by an IPv6 address."""

    def __init__(self, name: str) -> None:
        problem = f"{name} is an IPv6 address" if ":" in name else f"{name} has only an IPv6 address"
        advice = "Give that host an IPv4 address, and use that address or a name that has it."
        super().__init__(f"{problem}, and {IPV4_ONLY} {advice}", ErrorKind.USAGE)


def resolve(name: str) -> str:
    """Return the IPv4 address for a host's name or address. This blocks while a name server is asked."""
    if ":" in name:
        raise OnlyIPv6(name)
    try:
        return socket.gethostbyname(name)
    except (OSError, UnicodeError):  # Python itself refuses a name with an empty or overlong label.
        pass
    try:
        socket.getaddrinfo(name, None, socket.AF_INET6)
    except (OSError, UnicodeError):
        raise SojournError(f"No address is found for {name}.", ErrorKind.UNREACHABLE) from None
    raise OnlyIPv6(name)


def resolve_with_route(name: str) -> str:
    """Do as `resolve`, and also require that this host has a route to the address."""
    if local_address_for(address := resolve(name)) is None:
        problem = f"This host has no IPv4 route to {address}, and {IPV4_ONLY}"
        raise SojournError(f"{problem} Check this host's address and routes.", ErrorKind.UNREACHABLE)
    return address


def local_address_for(address: str) -> str | None:
    """Return the local address that this host would use to reach `address`. No packet is sent."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))
        return str(probe.getsockname()[0])
    return None


def own_address() -> str | None:
    """Return this host's IPv4 address on the default route, or else that of its first network interface."""
    import psutil

    nics = (nic for name, nics in psutil.net_if_addrs().items() if not name.startswith("sj") for nic in nics)
    addresses = (nic.address for nic in nics if nic.family == socket.AF_INET)
    external = (address for address in addresses if not ipaddress.ip_address(address).is_loopback)
    return local_address_for(OUTSIDE_ADDRESS) or next(external, None)
