"""Hosts cannot reach each other over IPv6, and every command that meets such a host says so."""

import shutil

from msgspec.structs import replace

from sojourn.config.paths import BUNDLE_FILE
from sojourn.membership import tokens
from tests.cluster.lab import BY_HAND, until

LIMIT = "Sojourn's hosts reach each other over IPv4 only."
NAME_SIX = "echo 2001:db8::6 six >>/etc/hosts; sed -i 's/^hosts:.*/hosts: files/' /etc/nsswitch.conf"


def test_a_host_with_only_an_ipv6_address_is_named_as_the_cause(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, hosts=2, config=BY_HAND, bare=True)
    shutil.copyfile(BUNDLE_FILE, lab.shared / "bundle.zip")
    for host in ("h1", "h2"):
        lab.sh(host, "sh", "-ec", f"{NAME_SIX}; ip -4 address flush dev eth0")
    said = lab.sh("h1", "sojourn", "init", "--bundle", "bundle.zip").stdout
    assert f"This host has no IPv4 address, and {LIMIT}" in said
    for role in ("balancer", "migrator"):
        lab.daemon("h1", role, "start")
    assert f"h1 has no IPv4 address, and {LIMIT}" in lab.sh("h1", "sojourn", "token", expect=3).stderr
    for address in ("2001:db8::6", "[2001:db8::6]:7422", "six"):
        assert f"IPv6 address, and {LIMIT}" in lab.sh("h1", "sojourn", "token", "--address", address, expect=2).stderr

    token = tokens.parse(lab.ask("h1", "sojourn", "token", "--address", "10.77.0.1")["token"])
    assert f"no IPv4 route to 10.77.0.1, and {LIMIT}" in lab.sh("h2", "sojourn", "join", token.text, expect=4).stderr
    by_name = replace(token, address="six").text
    assert f"six has only an IPv6 address, and {LIMIT}" in lab.sh("h2", "sojourn", "join", by_name, expect=2).stderr

    six = {"host": "six", "role": "migrator", "key": token.identity.public}
    lab.amend_members(lambda listed: [*listed, six], ["h1"])
    for role in ("balancer", "migrator"):
        until(lambda role=role: "six has only an IPv6 address" in lab.log_of("h1", role), f"the {role} to say why")
    (found,) = (one for one in lab.ask("h1", "sojourn", "doctor", expect=1) if one["check"] == "addresses")
    assert (found["state"], "six has only an IPv6 address" in found["message"]) == ("failed", True)
