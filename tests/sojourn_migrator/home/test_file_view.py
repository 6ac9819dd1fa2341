import stat

import pytest

from sojourn.model.homes import FileStatus, Home, HomePath
from sojourn_migrator.messages.file_view import FileView, PathKind

FOLDER = FileStatus(1, 2, stat.S_IFDIR | 0o755)
TOP = (b"/data", b"/home", b"/opt", b"/scratch", b"/tmp", b"/usr", b"/var")
MOUNTS = (b"/home/ada/usb", b"/opt/apps", b"/var/tmp/disk")
HOME = Home(
    "h1",
    paths=(
        *(HomePath(path, FOLDER) for path in TOP),
        HomePath(b"/link", FOLDER, b"data"),
        *(HomePath(path, FOLDER, file_system="ext4") for path in MOUNTS),
    ),
    scratch=(b"/scratch",),
    local=(b"/data/sets",),
    folders=(b"/var/lib/ada", b"/opt/apps/work"),
)
AWAY = FileView(HOME, "h2", b"/tmp/work", (b"/home", b"/opt/apps", b"/scratch", b"/data/sets"))


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        (b"/", PathKind.SYSTEM),
        (b"/swapfile", PathKind.SYSTEM),
        (b"/usr/bin/cat", PathKind.SYSTEM),
        (b"/data/sets/a", PathKind.SYSTEM),
        (b"/data/setsquare", PathKind.HOME),
        (b"/tmp/a", PathKind.OWN),
        (b"/var/tmp/disk/a", PathKind.OWN),
        (b"/scratch/a", PathKind.OWN),
        (b"/tmp/work/a", PathKind.HOME),
        (b"/var/lib/ada/.profile", PathKind.HOME),
        (b"/home/ada/a", PathKind.SHARED),
        (b"/home/ada/usb/a", PathKind.HOME),
        (b"/opt/apps/work/a", PathKind.SHARED),
    ],
)
def test_the_nearest_folder_decides_whose_a_path_is(path, kind):
    assert AWAY.kind(path) is kind
    assert AWAY.serves(path) == (kind is PathKind.HOME)


def test_nothing_is_served_on_the_home_and_only_there_a_system_file_is_the_homes():
    at_home = FileView(HOME, "h1")
    assert not at_home.serves(b"/home/ada/a")
    assert [view.sees_homes(b"/usr/a") for view in (at_home, AWAY)] == [True, False]
