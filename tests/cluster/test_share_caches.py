"""On a share whose clients cache for an hour, a task sees at once what it did on other hosts, with nothing open."""

import pytest

from tests.cluster.homes import HomeFolder, held_at
from tests.cluster.lab import until

CACHING = "attr_timeout=3600,entry_timeout=3600,negative_timeout=3600"
PROGRAM = """
    def look(): print(os.path.exists("a/made"), os.path.getsize("a/grown"), os.path.exists("a/removed"))
    os.mkdir("a"); open("a/grown", "w").write("a"); open("a/removed", "w").close()
    print([line.split()[2] for line in open("/proc/mounts") if f" {os.path.dirname(os.getcwd())} " in line][-1])
    look(); pause("looked")
    open("a/made", "w").close(); open("a/grown", "w").write("abc"); os.remove("a/removed")
    print([line.split()[2] for line in open("/proc/mounts") if f" {os.path.dirname(os.getcwd())} " in line][-1])
    pause("changed"); look()
"""


def folder_on_share(lab, kind):
    """h1 and h2 mount the share, and h3 does not."""
    lab.sh("h1", "mkdir", "-p", kind, user="user1")
    for host in ("h1", "h2"):
        lab.sh(host, "mkdir", "-p", point := f"/srv/{kind}")
        lab.begin(host, "bindfs", "-f", "-o", f"{CACHING},subtype={kind}", kind, point)
        until(lambda host=host, point=point: point in lab.sh(host, "cat", "/proc/mounts").stdout, "the mount")
    return f"/srv/{kind}"


@pytest.fixture(scope="module")
def droppable(lab):
    return folder_on_share(lab, "bindfs")


def journey(lab, share, last):
    job = (home := HomeFolder(lab, share)).start(PROGRAM, "h1")
    lab.move(job.reach("looked").id, "h2", user="user1")
    with held_at(lab, "h2", "prepared", "migrate", job.id, last):  # The changes come after the move's check.
        assert home.sh("test ! -e a/made; test -e a/removed; wc -c <a/grown") == "1\n"  # This fills h1's cache.
        job.open_gate("looked")
        job.reach("changed")
    _, *before, _, mounted_on_h2, _, made, size, removed = job.finish("changed")
    assert (before, [made, size, removed]) == (["False", "1", "True"], ["True", "3", "False"])
    return mounted_on_h2


@pytest.mark.parametrize("last", ["h1", "h3"])
def test_a_share_is_used_directly_and_its_caches_are_dropped(lab, droppable, last):
    """h3 is served the share by h1, which has it cached."""
    assert journey(lab, droppable, last) == "fuse.bindfs"


def test_a_share_with_a_cache_of_its_own_is_served(lab):
    assert journey(lab, folder_on_share(lab, "sshfs"), "h1") == "fuse.sojourn"
