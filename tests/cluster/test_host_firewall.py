"""Sojourn beside the programs that manage a host's network: nftables.service, firewalld, NetworkManager, networkd."""

import os
import re
import signal

import pytest

from tests.cluster.connections import Connections
from tests.cluster.lab import until

RELOAD, STOP = "nft -f /etc/nftables.conf", "nft flush ruleset"  # what Debian's nftables.service runs
CHANGES = (
    RELOAD,
    STOP,
    "nft delete table ip sojourn",
    "nft delete table netdev sojourn",
    "nft flush chain bridge sojourn own_address_only",
    "nft flush set bridge sojourn pods",
    "nft add element ip sojourn members { 10.77.0.254 }",
    "nft 'add table ip sojourn { flags dormant; }'",
)
BUS = """<busconfig><type>system</type><listen>unix:path=/run/dbus/system_bus_socket</listen>
<policy context="default"><allow user="*"/><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/>
</policy></busconfig>"""


@pytest.fixture
def pair(own_lab, tmp_path):
    return own_lab.open(tmp_path, hosts=2)


def script(lab, host, text, **options):
    return lab.sh(host, "sh", "-ec", text, **options).stdout


def start_bus(lab, host):
    script(lab, host, "mkdir -p /run/dbus; cat >/run/dbus/bus.conf", input=BUS)
    assert lab.begin(host, "dbus-daemon", "--config-file=/run/dbus/bus.conf", "--print-address").stdout.readline()


def keep_sending(lab, host, *words, **options):
    sender = lab.begin(host, "python3", "datagrams.py", *words, as_owner=host == "site", **options)
    assert sender.stdout.readline() == b"sending\n"


def send_through_h2(lab):
    """Have h1 keep sending to the site with h2 as its router. Return the file in which the site notes arrivals."""
    lab.begin("site", "python3", "datagrams.py", "listen", "at-site", as_owner=True)
    until((lab.shared / "at-site").exists, "the site to listen")
    script(lab, "h2", "for link in all eth0; do echo 0 >/proc/sys/net/ipv4/conf/$link/send_redirects; done")
    script(lab, "h1", "ip route add 10.77.0.254 via 10.77.0.2 table 7; ip rule add ipproto udp dport 9200 table 7")
    keep_sending(lab, "h1", "send", "transit", "10.77.0.254")
    return lab.shared / "at-site"


def restart_migrator(lab, host, *, is_router):
    lab.daemon(host, "migrator", "kill")
    script(lab, host, f"sojourn setup --remove; echo {int(is_router)} >/proc/sys/net/ipv4/ip_forward")
    lab.daemon(host, "migrator", "start")


class ForbiddenTraffic:
    """Keeps sending each kind of packet that h2 must drop, and tells which kinds have arrived."""

    def __init__(self, lab):
        self._lab, self._at_site = lab, send_through_h2(lab)
        listener = lab.show(lab.start("python3", "datagrams.py", "listen", "at-task", on="h2"))["address"]
        until((lab.shared / "at-task").exists, "the task to listen")
        stolen, send = lab.show(lab.start("sleep", "600"))["address"], "python3 datagrams.py send"
        spoof = f"ip address add {stolen}/32 dev eth0; {send} own {listener} & {send} spoofed {listener} {stolen}"
        lab.await_output(lab.start("sh", "-c", spoof, on="h2"), "sending\nsending\n")
        script(lab, "h1", f"ip route add {listener} via 10.77.0.2")
        keep_sending(lab, "h1", "send", "unasked", listener)
        keep_sending(lab, "site", "tunnel", "10.77.0.2")
        keep_sending(lab, "h2", "tunnel", "10.77.0.1", user="user1")
        until(lambda: "own" in (lab.shared / "at-task").read_text(), "a task's honest packets to arrive")

    def arrived(self):
        noted = set((self._at_site.read_text() + (self._lab.shared / "at-task").read_text()).split()) - {"own"}
        count = "cat /sys/class/net/sojourn0/statistics/rx_packets"
        tunnels = {"h2": "a stranger's tunnel", "h1": "a user's tunnel"}
        return noted | {kind for host, kind in tunnels.items() if int(script(self._lab, host, count))}


def rules(lab):
    """Return the lines of Sojourn's tables on h2. Neither tables nor a set's elements keep their order."""
    tables = re.findall(r"^table \w+ sojourn.*?^}", script(lab, "h2", "nft list ruleset"), re.MULTILINE | re.DOTALL)
    return sorted(re.findall(r"[^\s,]+", re.sub("#.*", "", " ".join(tables))))


def kill_table_owner(lab):
    (pid,) = (group := lab.cgroup("h2", "keepers-firewall")).processes()
    os.kill(pid, signal.SIGKILL)
    until(lambda: pid not in group.processes(), "the table owner to die")


def test_no_change_of_the_ruleset_lets_a_forbidden_packet_pass_or_breaks_a_connection(pair):
    lab = pair
    assert "flush ruleset" in script(lab, "h2", "cat /etc/nftables.conf")
    restart_migrator(lab, "h2", is_router=False)
    connections, forbidden = Connections(lab), ForbiddenTraffic(lab)
    whole = rules(lab)
    script(lab, "h2", "nft add table ip other; nft delete table ip other")
    assert "put back" not in lab.log_of("h2", "migrator")
    for change in CHANGES:
        script(lab, "h2", change)
        until(lambda: rules(lab) == whole, f"the rules to be back after `{change}`")
        connections.go_on()
    assert "not permitted" in lab.sh("h2", "nft", "flush", "table", "ip", "sojourn_owned", expect=1).stderr
    kill_table_owner(lab)
    until(lambda: rules(lab) == whole, "the rules to be back after their owner's death")

    lab.daemon("h2", "migrator", "kill")
    script(lab, "h2", f"{RELOAD}; {STOP}")
    assert forbidden.arrived() == set()
    lab.daemon("h2", "migrator", "start")
    assert rules(lab) == whole
    connections.go_on()
    script(lab, "h2", RELOAD)
    call = ("python3", "calls.py", f"{connections.server}-0", "10.77.0.254")
    assert lab.sh("h1", "sojourn", "run", "--on", "h2", *call, user="user1", input="new\n").stdout == "new\n"
    assert forbidden.arrived() == set()

    # Only three faults together remove the rules. That shows that each kind of packet was really being sent.
    lab.daemon("h2", "migrator", "kill")
    kill_table_owner(lab)
    assert forbidden.arrived() == set()
    script(lab, "h2", STOP)
    until(lambda: len(forbidden.arrived()) == 5, "every kind of packet to arrive")


def findings(lab, host):
    return {one["check"]: one for one in lab.ask(host, "sojourn", "doctor", expect=None)}


def start_firewalld(lab, host):
    lab.unpack_debs(host)
    start_bus(lab, host)
    lab.begin(host, "firewalld", "--nofork", "--nopid", stderr=None)
    until(lambda: not lab.sh(host, "firewall-cmd", "--state", expect=None).returncode, "firewalld to run")


def test_the_first_host_is_told_to_open_firewalld_before_another_tries_to_join(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, hosts=1)
    start_firewalld(lab, "h1")
    call = ("python3", "-c", "import socket; socket.create_connection(('10.77.0.1', 7422), 30)")
    assert lab.begin("site", *call, as_owner=True).wait() == 1
    script(lab, "h1", findings(lab, "h1")["ports"]["message"].partition("Run: ")[2])
    assert lab.begin("site", *call, as_owner=True).wait() == 0
    found = findings(lab, "h1")
    assert (found["ports"]["state"], found["overlay"]["state"]) == ("ok", "ok")


def test_doctors_commands_open_firewalld_for_good_and_for_sojourn_alone(pair):
    lab = pair
    restart_migrator(lab, "h2", is_router=True)  # So only firewalld stands in the way of transit.
    start_firewalld(lab, "h2")
    bind = "firewall-cmd --permanent --zone=dmz"
    script(lab, "h2", f"{bind} --add-interface=eth0; {bind} --remove-forward; firewall-cmd --reload")
    at_site, found = send_through_h2(lab), findings(lab, "h2")
    assert (found["ports"]["state"], found["overlay"]["state"]) == ("failed", "failed")
    (remedy,) = set(
        re.findall("Run: (firewall-cmd .*)", found["ports"]["message"] + "\n" + found["overlay"]["message"])
    )
    script(lab, "h2", remedy)
    connections = Connections(lab)
    script(lab, "h2", "firewall-cmd --reload")
    connections.go_on()
    found = findings(lab, "h2")
    assert (found["ports"]["state"], found["overlay"]["state"]) == ("ok", "ok")
    assert (at_site.read_text(), "put back" in lab.log_of("h2", "migrator")) == ("", False)
    script(lab, "h2", "firewall-cmd --zone=dmz --add-forward")
    until(at_site.read_text, "transit to arrive, now that the administrator allows it")
    connections.close()


# Each manager gets a profile that claims every link but eth0: its command, its setup, and its list of links.
MANAGERS = {
    "NetworkManager": (
        "NetworkManager --no-daemon",
        "printf '[main]\\ndns=none\\n[keyfile]\\nunmanaged-devices=interface-name:eth0\\n' "
        ">/etc/NetworkManager/NetworkManager.conf",
        "nmcli --terse --fields device,state device",
    ),
    "networkd": (
        "/lib/systemd/systemd-networkd",
        "id systemd-network || useradd --system systemd-network; "
        "install -d -o systemd-network /run/systemd/netif; "
        "printf '[Match]\\nName=!eth0 lo\\n[Network]\\nDHCP=no\\n' >/etc/systemd/network/10-all.network",
        "networkctl list --no-legend",
    ),
}


@pytest.mark.parametrize("manager", MANAGERS)
def test_a_manager_of_links_leaves_sojourns_alone(pair, manager):
    lab, (command, setup, listing) = pair, MANAGERS[manager]
    lab.daemon("h2", "migrator", "kill")
    lab.unpack_debs("h2")
    script(lab, "h2", f"sojourn setup --remove; {setup}")
    start_bus(lab, "h2")
    # A read-only /sys tells both managers not to wait for udev, which a testbed's host lacks.
    lab.begin("h2", "unshare", "--mount", "sh", "-c", f"mount -o remount,bind,ro /sys; exec {command}", stderr=None)
    script(lab, "h2", "ip link add other up type bridge; ip address add 192.0.2.1/24 dev other")

    def unmanaged():
        rows = lab.sh("h2", *listing.split(), expect=None).stdout.splitlines()
        return {link[0][:3]: "unmanaged" in row for row in rows if (link := re.search(r"sj\w+|sojourn0|other", row))}

    until(lambda: unmanaged() == {"oth": False}, f"{manager} to take another program's link")
    lab.daemon("h2", "migrator", "start")
    job = lab.start("sleep", "600", on="h2")
    expected = {"oth": False, "soj": True, "sjb": True, "sjv": True, "sjp": True}
    until(lambda: unmanaged() == expected, f"{manager} to leave Sojourn's links alone")
    lab.move(job, "h1")
    until(lambda: not lab.leftovers("h2"), "the pod to go")
    lab.daemon("h2", "migrator", "kill")
    script(lab, "h2", "sojourn setup --remove")
    assert script(lab, "h2", "find /run -path '*[Nn]etwork*' -name '*sojourn*'") == ""
    assert not os.path.exists(lab.cgroup("h2", "keepers-firewall").folder())
