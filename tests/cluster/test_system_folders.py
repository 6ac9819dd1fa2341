"""A task that changes one of a host's system folders, in whatever way, stays on that host."""

import secrets
import subprocess

import pytest

from sojourn_migrator.host_writes.folder_search import MAX_ENTRIES
from tests.cluster.home_folders import mount_image
from tests.cluster.homes import HomeFolder, refusal
from tests.cluster.lab import until

CHANGES = {
    "mkdir": "os.mkdir(f'{top}/new')",
    "symlink": "os.symlink('old', f'{top}/new')",
    "link": "os.link(f'{top}/old', f'{top}/new')",
    "rename": "os.rename(f'{top}/old', f'{top}/new')",
    "remove": "os.remove(f'{top}/old')",
    "chmod": "os.chmod(f'{top}/old', 0o600)",
    "utime": "os.utime(f'{top}/old', (1, 1))",
    "truncate": "os.truncate(f'{top}/old', 1)",
}


@pytest.fixture
def home(lab):
    return HomeFolder(lab)


def users_folder(lab, host, parent):
    top = f"{parent}/{secrets.token_hex(4)}"
    lab.sh(host, "sh", "-ec", f"mkdir -p {top}; echo text >{top}/old; chown -R user1 {top}")
    return top


def assert_stays(lab, home, host, top, change, before=lambda: None):
    """The task may move until it makes the change, whatever others do there."""
    job = home.start(f"top = {top!r}; pause('clean'); {change}; pause('changed')", host).reach("clean")
    before()
    lab.sh(host, "sh", "-c", f"mkdir {top}/others; touch {top}/others/file; chmod 640 {top}/old")
    lab.sh("h1", "migrate", "--check", job.id, "h3")
    job.open_gate("clean")
    assert top in refusal(lab, job.reach("changed").id, "h3", user=home.user)["wrote-on-host"]
    job.finish("changed")


def test_a_task_that_has_written_in_a_system_folder_stays_on_that_host(lab, home):
    for host in ("h1", "h2"):
        lab.sh(host, "mkdir", "-pm1777", "/var/open")
    for host, other in (("h2", "h1"), ("h1", "h2")):
        job = home.start("pause('clean'); open('/var/open/x', 'w').write('x'); pause('written')", other)
        lab.move(job.reach("clean").id, host, user="user1")
        job.open_gate("clean")
        assert "/var/open/x" in refusal(lab, job.reach("written").id, other)["wrote-on-host"]
        lab.sh("h1", "sojourn", "checkpoint", "--stop", job.id)
        assert "/var/open/x" in lab.sh("h1", "sojourn", "restore", "--on", other, job.id, expect=None).stderr
        lab.sh("h1", "sojourn", "restore", "--on", host, job.id)
        assert "wrote-on-host" in refusal(lab, job.id, other)
        job.finish("written")


@pytest.mark.parametrize("change", CHANGES)
def test_every_kind_of_change_on_the_root_file_system_counts(lab, home, change):
    assert_stays(lab, home, "h2", users_folder(lab, "h2", "/opt/vendor/tool"), CHANGES[change])


@pytest.mark.parametrize("change", ["mkdir", "chmod", "truncate"])
def test_a_change_deep_in_another_file_system_counts(lab, home, change):
    assert_stays(lab, home, "h2", users_folder(lab, "h2", "/run/a/b/c/d/e"), CHANGES[change])


def test_a_change_on_the_home_deep_in_the_users_own_tree_counts(lab, home):
    deep = users_folder(lab, "h1", f"{(top := users_folder(lab, 'h1', '/usr/local'))}/a/b/c/d")
    lab.sh("h1", "chown", "-R", "user1", top)
    assert_stays(lab, home, "h1", deep, CHANGES["rename"])


def test_a_change_to_the_users_file_in_a_closed_folder_counts(lab, home):
    lab.sh("h2", "chown", "root", top := users_folder(lab, "h2", "/var"))
    assert_stays(lab, home, "h2", top, CHANGES["truncate"])


def test_a_folder_or_a_disk_that_appears_while_the_task_runs_counts(lab, home):
    for top, make in (("/opt/late", "mkdir {}"), ("/run/media/a/b/disk", "mkdir -p {0}; mount -t tmpfs disk {0}")):
        script = f"{make.format(top)}; echo text >{top}/old; chown -R user1 {top}"
        assert_stays(lab, home, "h2", top, CHANGES["remove"], lambda s=script: lab.sh("h2", "sh", "-ec", s))


def test_a_new_migrator_finds_a_folder_that_appeared_while_it_was_down(lab, home):
    def make_folder():
        lab.daemon("h2", "migrator", "kill")
        lab.sh("h2", "sh", "-ec", "mkdir /opt/unseen; echo text >/opt/unseen/old; chown -R user1 /opt/unseen")
        lab.daemon("h2", "migrator", "start")
        until(lambda: lab.sh("h2", "sojourn", "ps", expect=None).returncode == 0, "the migrator to answer")

    assert_stays(lab, home, "h2", "/opt/unseen", CHANGES["remove"], make_folder)


def test_roots_change_on_an_overlay_counts(lab):
    assert_stays(lab, HomeFolder(lab, "/root", user=None), "h2", users_folder(lab, "h2", "/var/lib"), CHANGES["chmod"])


@pytest.mark.parametrize("files", [0, MAX_ENTRIES + 1])
def test_a_change_in_a_btrfs_subvolume_counts_however_much_the_user_has_there(lab, home, files):
    with (image := lab.shared / f"{files}.btrfs").open("wb") as file:
        file.truncate(128 << 20)
    subprocess.run(["mkfs.btrfs", "-q", "--mixed", image], check=True, capture_output=True)
    mount_image(lab, "h2", image, "/mnt/top")
    script = (
        "btrfs -q subvolume create /mnt/top/sub; mkdir -p /opt/sub; mount --bind /mnt/top/sub /opt/sub; cd /opt/sub"
    )
    lab.sh("h2", "sh", "-ec", f"{script}; umount /mnt/top; seq {files} | xargs -r touch")
    top = users_folder(lab, "h2", "/opt/sub/a/b/c/d/e")
    lab.sh("h2", "chown", "-R", "user1", "/opt/sub")
    assert_stays(lab, home, "h2", top, CHANGES["mkdir"])
    lab.sh("h2", "umount", "/opt/sub")


def mount_share(lab, host, point):
    lab.sh(host, "sh", "-ec", f"mkdir -p {point}; mkdir -m777 /srv/export")
    lab.begin(host, "bindfs", "-f", "/srv/export", point)
    until(lambda: point in lab.sh(host, "cat", "/proc/mounts").stdout, "the mount")


def test_a_share_in_a_system_folder_is_the_homes_and_a_visited_hosts_cannot_be_changed(lab, home):
    mount_share(lab, "h1", "/opt/homes"), mount_share(lab, "h2", "/opt/visited")
    program = """
        os.mkdir("/opt/homes/first"); pause("set"); os.rename("/opt/homes/first", "/opt/homes/second")
        try: os.mkdir("/opt/visited/new")
        except OSError as error: print(error.strerror)
    """
    job = home.start(program, "h1")
    lab.move(job.reach("set").id, "h2", user="user1")
    assert job.finish("set") == ["set", "Read-only", "file", "system"]
    assert [lab.sh(host, "ls", "/srv/export").stdout for host in ("h1", "h2")] == ["second\n", ""]
