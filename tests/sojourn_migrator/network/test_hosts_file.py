"""The file of task names that pods see as /etc/hosts."""

import pytest

from sojourn.model.hosts import SegmentNames
from sojourn_migrator.network.hosts_file import HostsFiles

ONE, TWO, THREE = ({f"k3f9-{number}": f"10.201.0.{number + 2}"} for number in range(3))


@pytest.fixture
def hosts_files(tmp_path):
    hosts_files = HostsFiles(tmp_path / "names")
    hosts_files.update(SegmentNames(7, 10, ONE | TWO))
    return hosts_files


def test_an_update_is_made_in_place_and_reuses_the_line_of_a_removed_name(hosts_files: HostsFiles):
    path = hosts_files.path(7)
    before, inode = path.read_text(), path.stat().st_ino
    hosts_files.update(SegmentNames(7, 11, TWO | THREE))
    after = path.read_text()
    assert hosts_files.names(7) == SegmentNames(7, 11, TWO | THREE)
    assert (after.index("k3f9-1"), len(after), path.stat().st_ino) == (before.index("k3f9-1"), len(before), inode)


def test_an_older_list_only_adds_names(hosts_files: HostsFiles):
    hosts_files.update(SegmentNames(7, 9, THREE))
    assert hosts_files.names(7) == SegmentNames(7, 10, ONE | TWO | THREE)


def test_each_segment_has_its_own_file_which_survives_a_restart(hosts_files: HostsFiles, tmp_path):
    hosts_files.update(SegmentNames(8, 1, THREE))
    restarted = HostsFiles(tmp_path / "names")
    assert [restarted.names(segment).addresses for segment in (7, 8)] == [ONE | TWO, THREE]
    restarted.remove_all_but({8})
    assert restarted.names(7).addresses == {}
