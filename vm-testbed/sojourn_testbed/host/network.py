"""The site's bridge and each host's cable. A cable stays cut or throttled through a crash of its host."""

import re

from sojourn.errors import ErrorKind, SojournError
from sojourn_testbed.base import processes
from sojourn_testbed.base.agent_link import OUTER_ADDRESS
from sojourn_testbed.base.layout import SITE, SITE_ADDRESS, Layout, address_of, number_of

_BRIDGE = "site0"
_BITS = {"kbit": 10**3, "mbit": 10**6, "gbit": 10**9}
_LEAST_BITS_PER_SECOND, _MOST_BITS_PER_SECOND = 8 * _BITS["kbit"], 100 * _BITS["gbit"]
_BURST_SECONDS = 0.005
_LEAST_BURST_BYTES = 4096
CARD_TAP, AGENT_TAP = "card", "agent"
_AROUND_A_GUEST = (
    "link add plug type bridge",
    *(f"link set {link} addrgenmode none" for link in ("plug", "eth0", CARD_TAP, AGENT_TAP)),
    *(f"link set {link} master plug up" for link in ("eth0", CARD_TAP)),
    "link set plug arp off up",
    f"address add {OUTER_ADDRESS}/30 dev {AGENT_TAP}",
    f"link set {AGENT_TAP} up",
)


def parse_rate(text: str) -> int | None:
    """Bits a second, or None for `off`."""
    if text.lower() == "off":
        return None
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,9})?)([kmg]bit)", text.lower())
    rate = int(float(match[1]) * _BITS[match[2]]) if match else 0
    if not _LEAST_BITS_PER_SECOND <= rate <= _MOST_BITS_PER_SECOND:
        raise SojournError(
            f"{text!r} is not a rate from 8kbit to 100gbit. Write it like 100mbit, or off.", ErrorKind.USAGE
        )
    return rate


def mac_of(host: str) -> str:
    """The same at every boot, as with a real card, so that the neighbours' ARP entries stay good."""
    return f"02:77:00:00:00:{number_of(host):02x}"


def settings_of(host: str) -> tuple[str, ...]:
    """For `ip -batch`, on the host."""
    address = f"address add {address_of(host)}/24 dev eth0"
    return "link set lo up", address, "link set eth0 up", f"route add default via {SITE_ADDRESS}"


def _batch(layout: Layout, place: str, tool: str, *lines: str) -> None:
    command = ["nsenter", f"--net=/proc/{layout.init_pid(place)}/ns/net", tool, "-batch", "-"]
    processes.check(command, f"change the network of {place}", "\n".join(lines) + "\n")


def build_bridge(layout: Layout) -> None:
    _batch(
        layout,
        SITE,
        "ip",
        "link set lo up",
        f"link add {_BRIDGE} address 02:77:00:00:00:fe type bridge",
        f"address add {SITE_ADDRESS}/24 dev {_BRIDGE}",
        f"link set {_BRIDGE} up",
    )


class Cable:
    """A veth pair: eth0 in the host, and a port with the host's name at the site.

    For a guest, eth0 is in QEMU's network namespace, and bridged to the guest's card.
    """

    def __init__(self, layout: Layout, host: str) -> None:
        self._layout, self._host = layout, host
        self._cut_mark, self._rate_file = layout.record(host) / "cut", layout.record(host) / "rate"

    @property
    def is_cut(self) -> bool:
        return self._cut_mark.exists()

    def plug(self) -> None:
        host = self._host
        guest = self._layout.has_guests
        peer = f"name eth0 {'' if guest else f'address {mac_of(host)}'} netns {self._layout.init_pid(host)}"
        # Off the bridge, a port would answer for the site by itself, unless it has neither ARP nor an IPv6 address.
        port = f"link add {host} type veth peer {peer}", f"link set {host} arp off addrgenmode none"
        _batch(self._layout, SITE, "ip", *port, f"link set {host} up")
        _batch(self._layout, host, "ip", *(_AROUND_A_GUEST if guest else settings_of(host)))
        self.set_cut(self.is_cut)
        if self._rate_file.exists():
            self.set_rate(int(self._rate_file.read_text()))

    def unplug(self) -> None:
        """Left to the kernel, the pair would go only some time after its namespace, and be in the next boot's way."""
        site = f"--net=/proc/{self._layout.init_pid(SITE)}/ns/net"
        processes.capture(["nsenter", site, "ip", "link", "delete", self._host], f"unplug {self._host}")

    def set_cut(self, cut: bool) -> None:
        if self._layout.running(self._host):
            _batch(self._layout, SITE, "ip", f"link set {self._host} {'nomaster' if cut else f'master {_BRIDGE}'}")
        if cut:
            self._cut_mark.touch()
        else:
            self._cut_mark.unlink(missing_ok=True)

    def set_rate(self, bits_per_second: int | None) -> None:
        ends = ((SITE, self._host), (self._host, "eth0")) if self._layout.running(self._host) else ()
        for place, device in ends:
            if bits_per_second:
                burst = max(_LEAST_BURST_BYTES, int(bits_per_second / 8 * _BURST_SECONDS))
                line = f"qdisc replace dev {device} root tbf rate {bits_per_second}bit burst {burst} latency 50ms"
                _batch(self._layout, place, "tc", line)
            elif self._rate_file.exists():
                _batch(self._layout, place, "tc", f"qdisc delete dev {device} root")
        if bits_per_second:
            self._rate_file.write_text(str(bits_per_second))
        else:
            self._rate_file.unlink(missing_ok=True)
