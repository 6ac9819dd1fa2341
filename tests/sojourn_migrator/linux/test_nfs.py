from sojourn_migrator.linux.nfs import mounts_holding

TABLE = (
    b"/dev/vda / ext4 rw 0 0\n"
    b"nfsd /proc/fs/nfsd nfsd rw 0 0\n"
    b"files:/home /home nfs4 rw,vers=4.2 0 0\n"
    b"files:/p /srv/our\\040projects nfs rw,vers=3 0 0\n"
)


def test_only_the_mounts_that_a_task_uses_are_chosen():
    assert mounts_holding([b"/usr/bin/python3", b"/homely", b"/proc/fs/nfsd/x"], TABLE) == set()
    assert mounts_holding([b"/home"], TABLE) == {b"/home"}
    assert mounts_holding([b"/home/ada/x", b"/srv/our projects/y"], TABLE) == {b"/home", b"/srv/our projects"}


def test_a_root_on_nfs_holds_every_path():
    assert mounts_holding([b"/usr/bin/python3"], b"files:/root / nfs rw 0 0\n") == {b"/"}
