"""A user whom only sssd knows, and whose home autofs mounts from an NFS server when it is first used."""

import pytest

from tests.cluster.guests import HOSTS, until

USER, HOME = "user3", "/users/user3"


@pytest.fixture(scope="module")
def automounted_homes(guests):
    """h1 is the server. With `nobind` it is a client like h2, and with a port autofs needs no rpcbind."""
    guests.script(
        "h1",
        f"install -d -m 700 -o {USER} -g {USER} /srv/users/{USER}\n"
        "echo '/srv/users 10.77.0.0/24(rw,root_squash,no_subtree_check)' >/etc/exports\n"
        r"printf '[nfsd]\nvers3=n\ngrace-time=10\n' >/etc/nfs.conf.d/testbed.conf"
        "\nsystemctl start nfs-server; firewall-cmd --add-service=nfs",
    )
    for host in HOSTS:
        guests.script(
            host,
            f"! grep {USER} /etc/passwd || exit\n"
            "echo '* -fstype=nfs4,port=2049 h1:/srv/users/&' >/etc/auto.users\n"
            "echo '/users /etc/auto.users nobind' >/etc/auto.master.d/users.autofs; systemctl restart autofs",
        )


def test_a_task_moves_to_a_host_that_has_yet_to_mount_its_home(guests, automounted_homes):
    assert HOME not in guests.script("h2", "cat /proc/mounts")
    script = f"python3 {guests.shared}/counter.py count 8 >output"
    job = guests.script("h1", f"cd; sojourn run --detach --on h1 -- sh -c '{script}'", user=USER)

    def count():
        return int(guests.script("h1", f"cat /srv/users/{USER}/count | wc -l"))

    for host in ("h2", "h1"):
        before = count()
        until(lambda before=before: count() > before + 3, "it to count")
        guests.sh("h1", "migrate", job, host, user=USER)
    guests.script("h1", "touch ~/count.stop", user=USER)
    guests.sh("h1", "sojourn", "wait", job, expect=7)
    numbers = [str(number) for number in range(count())]
    assert guests.script("h1", "cat ~/count ~/output", user=USER).split() == [*numbers, *numbers, "ballast", "intact"]


def test_a_running_task_reaches_a_folder_that_is_mounted_only_when_it_asks(guests, automounted_homes):
    guests.script("h1", f"install -d -o {USER} /srv/users/data; echo found >/srv/users/data/file")
    for host in HOSTS:
        script = f"cd; sojourn run --on {host} -- sh -c 'cat /users/data/file; stat -f -c %T .'"
        assert guests.script("h1", script, user=USER).split() == ["found", "nfs"]
        guests.script("h1", "! mountpoint -q /users/data || umount /users/data")
