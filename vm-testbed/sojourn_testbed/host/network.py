"""The site's bridge, and each host's link to it. A link stays cut or throttled when its host crashes."""

import re

from sojourn.errors import ErrorKind, SojournError
from sojourn_testbed.base import processes
from sojourn_testbed.base.agent_link import OUTER_ADDRESS
from sojourn_testbed.base.layout import SITE, SITE_ADDRESS, Layout, address_of, number_of

_BRIDGE = "site0"
_BITS = {"kbit": 10**3, "mbit": 10**6, "gbit": 10**9}
_MIN_BITS_PER_SECOND, _MAX_BITS_PER_SECOND = 8 * _BITS["kbit"], 100 * _BITS["gbit"]
_BURST_SECONDS = 0.005
_MIN_BURST_BYTES = 4096
CARD_TAP, AGENT_TAP = "card", "agent"
_QEMU_IP_COMMANDS = (
    "link add plug type bridge",
    *(f"link set {link} addrgenmode none" for link in ("plug", "eth0", CARD_TAP, AGENT_TAP)),
    *(f"link set {link} master plug up" for link in ("eth0", CARD_TAP)),
    "link set plug arp off up",
    f"address add {OUTER_ADDRESS}/30 dev {AGENT_TAP}",
    f"link set {AGENT_TAP} up",
)


def parse_rate(text: str) -> int | None:
    """Return a rate in bits per second, or None for `off`."""
    if text.lower() == "off":
        return None
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,9})?)([kmg]bit)", text.lower())
    rate = int(float(match[1]) * _BITS[match[2]]) if match else 0
    if not _MIN_BITS_PER_SECOND <= rate <= _MAX_BITS_PER_SECOND:
        message = f"{text!r} is not a rate from 8kbit to 100gbit. Write it like 100mbit, or off."
        raise SojournError(message, ErrorKind.USAGE)
    return rate


def mac_of(host: str) -> str:
    """Return a host's MAC address. It is the same at every boot, so that the neighbours' ARP entries stay valid."""
    return f"02:77:00:00:00:{number_of(host):02x}"


def ip_commands(host: str) -> tuple[str, ...]:
    """Return the `ip -batch` commands that configure the network inside a host."""
    address = f"address add {address_of(host)}/24 dev eth0"
    return "link set lo up", address, "link set eth0 up", f"route add default via {SITE_ADDRESS}"


def _batch(layout: Layout, host: str, tool: str, *lines: str) -> None:
    command = ["nsenter", f"--net=/proc/{layout.init_pid(host)}/ns/net", tool, "-batch", "-"]
    processes.check(command, f"change the network of {host}", "\n".join(lines) + "\n")


def build_bridge(layout: Layout) -> None:
    bridge = f"link add {_BRIDGE} address 02:77:00:00:00:fe type bridge"
    address = f"address add {SITE_ADDRESS}/24 dev {_BRIDGE}"
    _batch(layout, SITE, "ip", "link set lo up", bridge, address, f"link set {_BRIDGE} up")


class Cable:
    """Connects a host to the site with a veth pair: eth0 in the host, and a port with the host's name at the site.

    For a guest, eth0 is in QEMU's network namespace, and is bridged to the guest's network card.
    """

    def __init__(self, layout: Layout, host: str) -> None:
        self._layout, self._host = layout, host
        self._cut_file, self._rate_file = layout.record(host) / "cut", layout.record(host) / "rate"

    @property
    def is_cut(self) -> bool:
        return self._cut_file.exists()

    def plug(self) -> None:
        host = self._host
        guest = self._layout.has_guests
        peer = f"name eth0 {'' if guest else f'address {mac_of(host)}'} netns {self._layout.init_pid(host)}"
        # Disable ARP and IPv6 addresses on the port, or it would answer for the site while it is off the bridge.
        port = f"link add {host} type veth peer {peer}", f"link set {host} arp off addrgenmode none"
        _batch(self._layout, SITE, "ip", *port, f"link set {host} up")
        _batch(self._layout, host, "ip", *(_QEMU_IP_COMMANDS if guest else ip_commands(host)))
        self.set_cut(self.is_cut)
        if self._rate_file.exists():
            self.set_rate(int(self._rate_file.read_text()))

    def unplug(self) -> None:
        """Delete the veth pair.

        The kernel would do so only some time after the namespace ends, which would block the next boot.
        """
        site = f"--net=/proc/{self._layout.init_pid(SITE)}/ns/net"
        processes.capture(["nsenter", site, "ip", "link", "delete", self._host], f"unplug {self._host}")

    def set_cut(self, cut: bool) -> None:
        if self._layout.running(self._host):
            _batch(self._layout, SITE, "ip", f"link set {self._host} {'nomaster' if cut else f'master {_BRIDGE}'}")
        if cut:
            self._cut_file.touch()
        else:
            self._cut_file.unlink(missing_ok=True)

    def set_rate(self, bits_per_second: int | None) -> None:
        ends = ((SITE, self._host), (self._host, "eth0")) if self._layout.running(self._host) else ()
        for host, device in ends:
            if bits_per_second:
                burst = max(_MIN_BURST_BYTES, int(bits_per_second / 8 * _BURST_SECONDS))
                line = f"qdisc replace dev {device} root tbf rate {bits_per_second}bit burst {burst} latency 50ms"
                _batch(self._layout, host, "tc", line)
            elif self._rate_file.exists():
                _batch(self._layout, host, "tc", f"qdisc delete dev {device} root")
        if bits_per_second:
            self._rate_file.write_text(str(bits_per_second))
        else:
            self._rate_file.unlink(missing_ok=True)
