"""The rules that let frames bypass the bridge. The scenario uses real nftables in namespaces of its own."""

import re
import subprocess
import sys
from ipaddress import IPv4Address

from sojourn.config.schema import LocalSection, NetworkSection
from sojourn_migrator.network import firewall, table_owner
from sojourn_migrator.network import overlay as overlay_module
from sojourn_migrator.network.overlay import Overlay


def ip_link(*arguments):
    subprocess.run(["ip", "link", *arguments], check=True)


def scenario(lost_link):
    """Delete a link just before the rules for two pods are installed again, and print the resulting rules."""
    subprocess.run(["mount", "-t", "tmpfs", "run", "/run"], check=True)
    table_owner.start([])
    overlay, install = Overlay(NetworkSection(), LocalSection("h1")), firewall.install_fast_path

    def delete_link_and_install(*arguments):
        firewall.install_fast_path = install
        ip_link("del", lost_link)
        install(*arguments)

    ip_link("add", "sjv000001", "type", "bridge")
    for number, link in enumerate(("sjpstays", "sjpgoes"), 2):
        ip_link("add", link, "type", "bridge")
        overlay._addresses[link], overlay._segments[link] = IPv4Address(f"10.201.0.{number}"), 1
    overlay._update_fast_path()
    firewall.install_fast_path = delete_link_and_install
    overlay._update_fast_path()
    subprocess.run(["nft", "list", "ruleset"], check=True)


def many_pods():
    """Connect more pods than the fast path takes, remove all but the first and last, and print the rules twice."""
    subprocess.run(["mount", "-t", "tmpfs", "run", "/run"], check=True)
    table_owner.start([])
    overlay_module._FAST_PATH_PODS, overlay_module._MAX_FAST_PATH_PODS = 2, 4
    overlay = Overlay(NetworkSection(), LocalSection("h1"))
    overlay.prepare(frozenset())
    overlay._install_rules = None  # Nothing below may need a rebuild of all the rules.
    for number in range(2, 8):
        overlay.make_namespace(f"sjp{number}", f"10.201.0.{number}/16", 1)
    subprocess.run(["nft", "list", "ruleset"], check=True)
    print("LATER", flush=True)
    for number in range(3, 7):
        overlay.remove_link(f"sjp{number}")
    overlay.remove_unused()
    subprocess.run(["nft", "list", "ruleset"], check=True)


def rules_and_log(lost_link):
    command = ["unshare", "--net", "--mount", "--pid", "--fork", sys.executable, __file__, lost_link]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout, result.stderr


def test_the_other_pods_keep_their_rules_when_one_pod_has_just_gone():
    rules, log = rules_and_log("sjpgoes")
    assert 'fwd to "sjpstays"' in rules
    assert "sjpgoes" not in rules
    assert log == ""


def test_any_other_failure_is_logged_and_leaves_no_old_rule():
    rules, log = rules_and_log("sjv000001")
    assert "fwd to" not in rules
    assert "go through the bridge" in log


def test_the_newest_pods_are_on_the_fast_path_and_every_pod_counts_as_local():
    rules, log = rules_and_log("")
    before, after = rules.split("LATER")
    assert re.findall(r'fwd to "sjp(.)"', before) == ["7", "6", "5"]
    assert re.findall(r'fwd to "sjp(.)"', after) == ["7", "2"]
    assert re.search("set here {[^}]*", before)[0].count("02:53:") == 7
    assert set(re.findall(r'"sjp(.)" \. 02:53', after)) == {"2", "7"}
    assert log == ""


if __name__ == "__main__":
    scenario(sys.argv[1]) if sys.argv[1] else many_pods()
