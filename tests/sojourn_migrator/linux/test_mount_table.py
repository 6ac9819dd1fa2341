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
    assert mounts[b"/home"] == mount_table.Mount(3, b"/home", 41, "nfs4", "files:/export/staff", is_read_only=True)
    assert [mount_table.is_local(mount.file_system) for mount in mounts.values()] == [True, False, False]
