"""A home serves a task's user only what that user could open there, and only on the host that has the task."""

import json

import pytest

from tests.cluster.homes import HomeFolder
from tests.cluster.lab import PYTHON

TRY = """
    import errno
    def attempt(path, mode="r"):
        try:
            with open(path, mode) as file: print(file.read().strip() if mode == "r" else "written")
        except OSError as error: print(errno.errorcode[error.errno])
"""


@pytest.fixture
def home(lab):
    return HomeFolder(lab)


def test_other_users_files_stay_closed_and_the_tasks_groups_count(lab, home):
    lab.sh("h1", "sh", "-c", "echo theirs >/home/user2/secret; chmod 666 /home/user2/secret", user="user2")
    files = "for name in root group other; do echo $name >$name; done; chmod 600 root; chmod 640 group other"
    lab.sh("h1", "sh", "-c", f"cd {home.path}; {files}; chgrp user1 group; chgrp user2 other")
    attempts = "    for path in '/home/user2/secret', 'root', 'group', 'other': attempt(path); attempt(path, 'a')"
    assert home.start(TRY + attempts, "h2").finish() == [*["EACCES"] * 4, "group", *["EACCES"] * 3]


def test_a_link_that_leads_out_is_followed_in_the_tasks_own_view(lab, home):
    lab.sh("h1", "sh", "-c", "echo hosts >/tmp/note; chmod 644 /tmp/note")
    home.sh("ln -s /etc/hostname system; ln -s ../../../tmp/note own; ln -s /etc/shadow closed; ln -s /proc/1/root up")
    attempts = "    for path in 'system', 'own', 'closed', 'up/etc/hostname': attempt(path)"
    assert home.start(TRY + attempts, "h2").finish() == ["h2", "ENOENT", "EACCES", "EACCES"]


def test_a_set_uid_program_of_the_homes_gains_nothing_on_another_host(lab, home):
    lab.sh("h1", "install", "-m4755", "/usr/bin/id", home.path)
    assert home.sh("sojourn run --on h2 -- ./id -un") == "user1\n"


def test_the_visited_hosts_users_cannot_look_into_the_home(lab, home):
    job = home.start("print(open('/proc/self/mounts').read().count('fuse.sojourn') > 0); pause('set')", "h2")
    job.reach("set")
    assert "fuse.sojourn" not in lab.sh("h2", "cat", "/proc/mounts").stdout
    pid = lab.sh("h2", "pgrep", "-u", "user1", "-n", "python3").stdout.strip()
    assert "Permission denied" in lab.sh("h2", "ls", f"/proc/{pid}/cwd/", user="user2", expect=2).stderr
    assert job.finish("set") == ["True", "set"]


def test_a_host_that_does_not_hold_the_task_is_not_served(lab, home):
    job = home.start("f = open('file', 'w'); fcntl.flock(f, 2); pause('set')", "h2").reach("set")
    task, pod = lab.show(job.id), lab.pods("h2")[-1].name

    def claim(host, uid, epoch):
        arguments = "h1:migrator", "home_claims", task["task"], pod, str(uid), str(task["uid"]), str(epoch)
        key = "/var/lib/sojourn/migrator/key"
        (outcomes,) = json.loads(lab.sh(host, PYTHON, "impostor.py", key, "30", *arguments).stdout)
        return {"only to the host that has it" in outcomes[kind] for kind in ("OpenHomeFiles", "CompareAtHome")}

    for epoch in (task["epoch"], task["epoch"] + 1, 10**9):
        assert claim("h3", task["uid"], epoch) == {True}
    home.sh("! flock -n file true")  # The other host's CloseHomeFiles has released nothing.
    assert claim("h2", 0, task["epoch"]) == {True}
    assert claim("h2", task["uid"], task["epoch"]) == {False}
    lab.sh("h1", "sojourn", "cancel", job.id)


def test_a_process_of_roots_task_that_has_given_root_up_does_not_get_it_back(lab):
    lab.sh("h1", "sh", "-c", "umask 077; mkdir -m755 /srv/roots; echo secret >/srv/roots/file")
    dropped = "setpriv --reuid user2 --regid user2 --clear-groups sh -c 'cat file; echo x >>file; touch new'"
    done = lab.sh("h1", "sojourn", "run", "--on", "h2", "sh", "-c", f"cd /srv/roots; cat file; {dropped}", expect=1)
    assert (done.stdout, done.stderr.count("Permission denied")) == ("secret\n", 3)
