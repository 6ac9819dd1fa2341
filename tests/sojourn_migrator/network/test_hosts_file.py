"""The file of names that pods see as /etc/hosts."""

import pytest

from sojourn.model.hosts import SegmentNames
from sojourn_migrator.network.hosts_file import HostsFiles

ONE, TWO, THREE = ({f"k3f9-{number}": f"10.201.0.{number + 2}"} for number in range(3))


@pytest.fixture
def directory(tmp_path):
    directory = HostsFiles(tmp_path / "names")
    directory.learn(SegmentNames(7, 10, ONE | TWO))
    return directory


def test_a_name_that_stays_keeps_its_place_in_the_same_file_and_a_gap_is_used_again(directory):
    path = directory.path(7)
    before, inode = path.read_text(), path.stat().st_ino
    directory.learn(SegmentNames(7, 11, TWO | THREE))
    after = path.read_text()
    assert directory.names(7) == SegmentNames(7, 11, TWO | THREE)
    assert (after.index("k3f9-1"), len(after), path.stat().st_ino) == (before.index("k3f9-1"), len(before), inode)


def test_a_late_list_removes_nothing(directory):
    directory.learn(SegmentNames(7, 9, THREE))
    assert directory.names(7) == SegmentNames(7, 10, ONE | TWO | THREE)


def test_segments_are_apart_and_a_restart_finds_them_again(directory, tmp_path):
    directory.learn(SegmentNames(8, 1, THREE))
    again = HostsFiles(tmp_path / "names")
    assert [again.names(segment).addresses for segment in (7, 8)] == [ONE | TWO, THREE]
    again.forget_all_but({8})
    assert again.names(7).addresses == {}
