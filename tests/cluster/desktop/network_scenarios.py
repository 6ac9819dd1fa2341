"""Sojourn beside a desktop's firewalld and NetworkManager, under systemd and udev.

The guests' firewalld has its stock zones, and the changes that `sojourn doctor` has asked for.
"""

import re

from tests.cluster.connections import Connections
from tests.cluster.guests import until


def test_connections_outlast_reloads_of_the_firewalls_and_a_restart_of_networkmanager(guests):
    guests.copy_programs("calls.py", "datagrams.py")
    connections, restored = Connections(guests), guests.log_of("h2", "migrator").count("put back")
    guests.script("h2", "nft -f /etc/nftables.conf; firewall-cmd --reload; systemctl restart NetworkManager")
    connections.go_on()
    until(lambda: guests.log_of("h2", "migrator").count("put back") > restored, "the rules to be put back")
    states = dict(line.split(":") for line in guests.script("h2", "nmcli -t -f device,state device").splitlines())
    ours = {(name[:3], state) for name, state in states.items() if re.match("sj|sojourn0", name)}
    assert ours == {(kind, "unmanaged") for kind in ("soj", "sjb", "sjv", "sjp")}
    assert states["eth0"] == "connected"
    found = {one["check"]: one for one in guests.ask("h2", "sojourn", "doctor", expect=None)}
    assert (found["ports"]["state"], found["overlay"]["state"]) == ("ok", "ok"), found
    connections.close()


def test_a_flush_while_the_migrator_is_stopped_lets_no_stranger_into_the_tunnels(guests):
    """The UDP port is open in firewalld, so only Sojourn's own rules keep the site's packets out."""
    guests.copy_programs("calls.py", "datagrams.py")
    count = "cat /sys/class/net/sojourn0/statistics/rx_packets"
    before = guests.script("h2", f"systemctl stop sojourn-migrator; nft flush ruleset; {count}")
    stranger = guests.begin("site", "python3", "datagrams.py", "tunnel", "10.77.0.2", as_owner=True)
    try:
        assert stranger.stdout.readline() == b"sending\n"
        assert guests.script("h2", count) == before
        stranger.terminate()
        stranger.wait()
        guests.sh("h1", "timeout", "3", "python3", "datagrams.py", "tunnel", "10.77.0.2", expect=124)
        assert int(guests.script("h2", count)) > int(before)
    finally:
        stranger.terminate()
        guests.script("h2", "firewall-cmd --reload; systemctl start sojourn-migrator")
