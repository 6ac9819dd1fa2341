from sojourn_migrator.linux import mount_table

TABLE = (
    b"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
    b"2 1 0:40 / /home rw shared:3 - autofs systemd-1 rw\n"
    b"3 2 0:41 /staff /home ro,nosuid shared:4 master:1 - nfs4 files:/export rw\n"
    b"4 1 0:42 / /srv/our\\040-\\040projects rw - nfs files:/p rw\n"
)


def test_the_topmost_mount_at_each_point_counts():
    mounts = mount_table.parse(TABLE)
    assert list(mounts) == [b"/", b"/home", b"/srv/our - projects"]
    assert mounts[b"/home"] == mount_table.Mount(3, b"/home", 41, "nfs4", "files:/export/staff", True, "files:/export")
    assert [mount_table.is_local(mount.file_system) for mount in mounts.values()] == [True, False, False]


def test_a_share_may_be_stale_unless_it_is_coherent_or_its_cache_can_be_dropped():
    fresh = ("ext4 a rw", "nfs4 a rw", "lustre a rw", "9p a rw,trans=virtio")
    stale = ("cifs a rw", "fuse.sshfs a rw", "fuse.glusterfs a rw", "9p a rw,cache=loose")
    for kind in fresh + stale:
        assert mount_table.parse(f"1 0 0:9 / /a rw - {kind}".encode())[b"/a"].may_be_stale is (kind in stale)
