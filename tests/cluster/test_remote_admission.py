"""A host admits a task from another host only as it would admit a login by ssh from there."""

import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.cluster.conftest import _run
from tests.cluster.lab import BY_HAND, Lab, until
from tests.cluster.test_admission import DETACH, codes, edited, refusal

CONFIG, ACCESS = "/etc/ssh/sshd_config", "/etc/security/access.conf"
INSTALL_SSHD = """
    cp -a sshd/usr/sbin/sshd /usr/sbin/ && cp -a sshd/usr/lib/*-linux-gnu/libwrap* /usr/lib/
    printf 'account required pam_access.so\\nsession required pam_permit.so\\n' >/etc/pam.d/sshd
    id sshd || echo sshd:*:990:65534::/run/sshd:/usr/sbin/nologin >>/etc/passwd
    printf 'staff room:*:4001:user1\\nlab[1]:*:4002:user1\\n' >>/etc/group
    echo 10.77.0.1 first.lab.example | cat - /etc/hosts >/tmp/hosts && cat /tmp/hosts >/etc/hosts
    rm -f /etc/ssh/ssh_host_* && ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key
    cp /bin/dash /usr/local/bin/unlisted-sh
    cp key.pub /etc/ssh/keys && echo AuthorizedKeysFile /etc/ssh/keys >>/etc/ssh/sshd_config
"""
INSTALL_UNUSED_SSHD = """
    cp -a sshd/usr/sbin/sshd /usr/sbin/ && cp -a sshd/usr/lib/*-linux-gnu/libwrap* /usr/lib/
    rm -rf /etc/ssh/ssh_host_* /run/sshd && sed -i /^sshd:/d /etc/passwd
    echo DenyUsers user2 >/etc/ssh/sshd_config && chmod 600 /etc/ssh/sshd_config
"""
SSH = ("ssh", "-F", "none", "-i", "key", "-o", "BatchMode=yes", "-o", "StrictHostKeyChecking=no", "10.77.0.2")
SSSD = """
[sssd]
services = nss, pam
domains = site
[domain/site]
id_provider = proxy
proxy_lib_name = files
auth_provider = none
access_provider = simple
simple_allow_users = user1
"""
START_SSSD = f"""
    mkdir -p /var/lib/sss/db /var/lib/sss/mc /var/lib/sss/pipes/private /var/lib/sss/pubconf /var/log/sssd /etc/sssd
    (umask 077; echo '{SSSD}' >/etc/sssd/sssd.conf)
    exec sssd --interactive
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """h2 has OpenSSH's sshd, whose PAM rules are pam_access alone."""
    lab = Lab().open(tmp_path_factory.mktemp("lab"), hosts=3, config=BY_HAND)
    shutil.copytree(Path(__file__).parents[2] / ".venv/sshd", lab.shared / "sshd", symlinks=True)
    lab.sh("h1", "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "key", user="user1")
    lab.sh("h2", "sh", "-ec", INSTALL_SSHD)
    yield from _run(lab)


@contextmanager
def with_shell(lab, shell):
    uid = lab.sh("h2", "id", "-u", "user1").stdout.strip()
    with edited(lab, "h2", "/etc/passwd", f"user1:*:{uid}:{uid}::/home/user1:{shell}\n"):
        yield


def ssh_admits(lab):
    lab.sh("h2", "mkdir", "-p", "/run/sshd")
    sshd = lab.begin("h2", "/usr/sbin/sshd", "-De")
    try:
        assert b"listening" in (said := sshd.stderr.readline()), said
        return lab.sh("h1", *SSH, "echo ran", user="user1", expect=None).stdout == "ran\n"
    finally:
        lab.sh("h2", "sh", "-c", "kill $(cat /run/sshd.pid); rmdir /run/sshd")
        sshd.wait(30)


def assert_as_ssh(lab, words):
    """Both ssh and Sojourn let user1 in from h1 if `words` is None. Otherwise neither does, and Sojourn says them."""
    assert ssh_admits(lab) == (words is None)
    if words is None:
        lab.sh("h1", "sojourn", "run", "--on", "h2", "true", user="user1")
    else:
        assert words in refusal(lab, "h2", "user1")


def finding(lab):
    (found,) = (one for one in lab.ask("h2", "sojourn", "doctor", expect=None) if one["check"] == "admission")
    return f"{found['state']}: {found['message']}"


@pytest.mark.parametrize(
    ("config", "access", "words"),
    [
        ("AllowGroups sudo", "", "the AllowGroups of its sshd keeps them out"),
        ('AllowGroups sudo "staff r*"\nDenyGroups lab1 staff', "", None),
        ("DenyGroups lab[1]\nAllowUsers user1", "", "DenyGroups"),
        ("AllowUsers user?@10.77.0.0/24,!10.77.0.3", "", None),
        ("AllowUsers root user1@10.77.0.*,!10.77.0.1", "", "AllowUsers"),
        ("UseDNS yes\nDenyUsers *@*.LAB.example", "", "DenyUsers"),
        ("Match Address 10.77.0.1 LocalAddress 10.77.0.2 LocalPort 22\nDenyUsers user1\nMatch all", "", "DenyUsers"),
        ("Match Address 10.77.0.3\nDenyUsers user1\nMatch all", "+:user1:10.77.0.1 sojourn\n-:ALL:ALL", None),
        ("Match User user1\nForceCommand internal-sftp\nMatch all", "", "ForceCommand"),
        ("", "-:user1:10.77.0.0/24", "for the service sshd and a login from 10.77.0.1"),
        ("UseDNS yes", "-:user1:.lab.example", "a login from first.lab.example"),
    ],
)
def test_sojourn_admits_whom_the_real_sshd_admits(lab, config, access, words):
    with edited(lab, "h2", CONFIG, f"{config}\n"), edited(lab, "h2", ACCESS, f"{access}\n"):
        assert_as_ssh(lab, words)


@pytest.mark.parametrize(
    ("shell", "words"),
    [
        ("", None),
        ("/usr/sbin/nologin", "their login shell there is /usr/sbin/nologin"),
        ("/bin/false", "their login shell there is /bin/false"),
        ("/bin/gone", "/bin/gone, is missing there"),
        ("/bin/sync", "their login shell there is /bin/sync"),
        ("/usr/local/bin/unlisted-sh", None),
    ],
)
def test_a_shell_that_runs_no_command_by_ssh_runs_no_task(lab, shell, words):
    with with_shell(lab, shell), edited(lab, "h2", "/etc/shells", "/usr/sbin/nologin\n/bin/false\n/bin/gone\n"):
        assert_as_ssh(lab, words)


def test_a_locked_account_counts_where_sshd_does_without_pam(lab):
    with edited(lab, "h2", "/etc/shadow", "user1:!:19000:0:99999:7:::\n"), edited(lab, "h2", CONFIG, "UsePAM no\n"):
        assert_as_ssh(lab, "their account is locked")


def test_a_rule_for_the_console_admits_only_what_was_typed_on_that_host(lab):
    def start(host, *options):
        return lab.sh(host, "sojourn", "run", "--detach", *options, "sleep", "600", user="user1").stdout.strip()

    running, stopped = start("h1", "--on", "h1"), start("h1", "--on", "h2")
    lab.sh("h1", "sojourn", "checkpoint", "--stop", stopped, user="user1")
    restarting = start("h1", "--on", "h2", "--restart", "--hosts", "h[23]")
    plain = lab.sh("h1", "sh", "-c", DETACH, user="user1").stdout.strip()
    with edited(lab, "h2", ACCESS, "+:user1:LOCAL\n-:user1:ALL\n"):
        words = "h2 does not admit user1: its PAM account check, for the service sshd and a login from 10.77.0.1"
        assert words in refusal(lab, "h2", "user1")
        at_home = lab.sh("h1", "sojourn", "run", "--on", "h1", "--home", "h2", "true", user="user1", expect=125)
        assert words in at_home.stderr
        for host, subject in (("h2", running), ("h1", plain)):  # Where the move is asked for changes nothing.
            assert codes(lab.ask(host, "migrate", subject, "h2", user="user1", expect=3)) == ["not-admitted"]
        assert words in lab.sh("h2", "sojourn", "restore", stopped, "--on", "h2", user="user1", expect=3).stderr
        lab.kill_keeper("h2", restarting)
        until(lambda: (task := lab.show(restarting))["state"] == "running" and task["restores"], "the restart")
        assert lab.show(restarting)["host"] == "h3"

        # The balancer has just been refused for h1's tasks, which must not keep h2's own from it.
        own = start("h2", "--on", "h3")
        obstacles = {one["host"]: one["obstacle"] or "" for one in lab.ask("h1", "sojourn", "why", own)["candidates"]}
        assert "refused" not in obstacles["h2"]
        lab.move(own, "h2", user="user1")
        inner = ("sojourn", "run", "--on", "h3", "--", "sojourn", "run", "--on", "h2", "true")
        lab.sh("h2", *inner, user="user1")
        assert words in lab.sh("h1", *inner, user="user1", expect=125).stderr
    for job in (running, restarting, own):
        lab.sh("h1", "sojourn", "cancel", job)
    lab.sh("h1", "kill", plain)


def test_sshd_has_no_say_in_what_is_typed_on_its_host_or_where_sojourn_has_pam_rules(lab):
    with edited(lab, "h2", CONFIG, "AllowGroups sudo\n"), ExitStack() as stack:
        assert "ok: Tasks from other hosts are admitted as sshd admits logins. Its AllowGroups" in finding(lab)
        with with_shell(lab, "/usr/sbin/nologin"):
            lab.sh("h2", "sojourn", "run", "--on", "h2", "true", user="user1")
        stack.enter_context(edited(lab, "h2", "/etc/pam.d/sojourn", "account required pam_access.so\n"))
        lab.sh("h1", "sojourn", "run", "--on", "h2", "true", user="user1")
        assert "note: The PAM service sojourn has its own rules" in finding(lab)
        with edited(lab, "h2", ACCESS, "-:user1:ALL EXCEPT LOCAL\n"):
            assert "for the service sojourn and a login from 10.77.0.1" in refusal(lab, "h2", "user1")


def test_an_sshd_that_has_never_run_has_its_say_without_host_keys_or_its_user(lab):
    lab.sh("h3", "sh", "-ec", INSTALL_UNUSED_SSHD)
    try:
        assert "separation user sshd does not exist" in lab.sh("h3", "/usr/sbin/sshd", "-T", expect=255).stderr
        lab.sh("h1", "sojourn", "run", "--on", "h3", "true", user="user1")
        assert "the DenyUsers of its sshd keeps them out" in refusal(lab, "h3", "user2")
    finally:
        lab.sh("h3", "rm", "/usr/sbin/sshd")


def test_a_host_whose_sshd_cannot_tell_admits_nobody_from_elsewhere(lab):
    with edited(lab, "h2", CONFIG, "AllowGrops sudo\n"):
        said = refusal(lab, "h2", "user1")
        assert "h2 cannot tell whether it admits user1: `sshd -T` fails" in said
        assert "AllowGrops" in said
        assert finding(lab).startswith("failed: `sshd -T` fails")


def test_the_access_rule_of_a_real_sssd_counts(lab):
    lab.unpack_debs("h3")
    lab.begin("h3", "sh", "-ec", START_SSSD)
    with edited(lab, "h3", "/etc/pam.d/sshd", "account required pam_sss.so\n"):
        run = ("sojourn", "run", "--on", "h3", "true")
        until(lambda: lab.sh("h1", *run, user="user1", expect=None).returncode == 0, "sssd to admit user1")
        assert "h3 does not admit user2: its PAM account check" in refusal(lab, "h3", "user2")
