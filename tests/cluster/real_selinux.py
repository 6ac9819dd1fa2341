"""A pool of h1, which has Debian 13 with SELinux enforcing, and h2, which has no SELinux. `make qemu` runs these.

On h1, user1's logins are unconfined, as the policy's default has it, and user2's are confined as user_u.
"""

import pytest

from sojourn_migrator.linux.selinux import LOGIN_LABEL
from tests.cluster.bare_guests import BareGuests
from tests.cluster.guests import Counter, until
from tests.manual import scripts_under

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(scope="module")
def guests():
    guests = BareGuests()
    try:
        guests.boot_and_install(["debian13-selinux", "debian12"])
        assert guests.script("h1", "getenforce") == "Enforcing"
        assert "Only users whose logins are unconfined_u" in guests.follow("h1", "CRIU")
        make_token, join = scripts_under("running.md", "Other hosts")
        guests.follow("h2", join, TOKEN=guests.follow("h1", make_token).strip())
        yield guests
    finally:
        guests.print_logs()
        guests.close()


def label_of(guests, pid):
    return guests.script("h1", f"ps -o label= {pid}")


def test_a_task_has_its_users_login_label_before_and_after_it_visits_a_host_without_selinux(guests):
    log_in = "systemd-run --quiet --wait -p PAMName=login -p User=user1"
    login = guests.script("h1", f"{log_in} sh -c 'id -Z >~/label'; cat ~user1/label")
    counter = Counter(guests, "labelled", options=("--pin",))
    assert [label_of(guests, pid) for pid in guests.counters_on("h1")] == [login]
    for host in ("h2", "h1"):
        move = guests.migrate(counter.job, host, "--mode", "pre-copy")
        assert (move["outcome"], move["mode"]) == ("moved", "pre-copy")
    assert [label_of(guests, pid) for pid in guests.counters_on("h1")] == [login]
    counter.finish()


def test_the_files_of_a_task_get_the_labels_that_a_login_would_give_them(guests):
    script = "touch /tmp/new new; stat -c %C /tmp/new new"
    expected = guests.script("h1", f"cd; {script}; rm /tmp/new new", user="user1")
    assert guests.script("h1", f"cd; sojourn run --on h1 -- sh -c '{script}'", user="user1") == expected
    served = guests.script("h1", "cd; sojourn run --on h2 -- touch served; stat -c %C served", user="user1")
    assert served == expected.split()[1]
    assert guests.script("h2", "cd; echo far >far; sojourn run --on h1 -- cat far", user="user1") == "far"


def test_a_plain_process_of_an_unconfined_login_moves(guests):
    """Its label has a narrower range than the migrator's, as a desktop's programs often have."""
    label = LOGIN_LABEL.removesuffix("-s0:c0.c1023")
    script = f"setsid runcon {label} python3 counter.py plain 8 </dev/null >/dev/null 2>&1 & echo $!"
    pid, record = guests.script("h1", script, user="user1"), guests.shared / "plain"
    until(record.exists, "it to count")
    assert label_of(guests, pid) == label
    job = guests.migrate(pid, "h2")["task"]
    assert (guests.counters_on("h1"), len(guests.counters_on("h2"))) == ([], 1)
    record.with_suffix(".stop").touch()
    guests.sh("h1", "sojourn", "wait", job, expect=7)
    numbers = record.read_text().split()
    assert numbers == [str(number) for number in range(len(numbers))]


def test_a_confined_user_gets_no_unconfined_process_by_way_of_another_host(guests):
    cause = "SELinux confines their logins there as user_u"
    for options in (("--on", "h1"), ("--on", "h2", "--home", "h1")):
        refused = guests.sh("h2", "sojourn", "run", *options, "--", "true", user="user2", expect=None)
        assert (bool(refused.returncode), cause in refused.stderr) == (True, True), refused
    job = guests.script("h2", "sojourn run --detach --on h2 -- sleep 9999", user="user2")
    assert cause in guests.sh("h2", "migrate", job, "h1", user="user2", expect=3).stderr
    guests.sh("h2", "sojourn", "cancel", "--now", job)


def test_a_confined_command_is_refused_where_the_policy_lets_it_connect(guests):
    """The testbed has made sssd's domain permissive, so nothing but the migrator stands in its way."""
    confined = "systemd-run --quiet --wait -p SELinuxContext=system_u:system_r:sssd_t:s0"
    script = f"{confined} /bin/sh -c '/usr/local/bin/sojourn ps 2>/root/refusal' || cat /root/refusal"
    assert "SELinux confines this command as sssd_t" in guests.script("h1", script)


def test_leave_removes_the_policy_module(guests):
    assert "sojourn" in guests.script("h1", "semodule --list-modules").split()
    guests.sh("h1", "sojourn", "leave", "--force", "--discard")
    assert "sojourn" not in guests.script("h1", "semodule --list-modules").split()
