"""The freeze may skip a file only if nothing can have been written to it since it was flushed."""

import mmap
import os

import pytest

from sojourn_migrator.inspection.user_helper.flushing import Flusher
from tests.cluster.lab import until


@pytest.fixture
def flushed(tmp_path):
    """Return a flusher, and two files that it skips."""
    flusher, paths = Flusher(), [bytes(tmp_path / name) for name in ("one", "other")]
    for path in paths:
        with open(path, "wb") as file:
            file.write(bytes(mmap.PAGESIZE))
    assert not flusher.flush(paths)
    until(lambda: flusher.flush(paths).keys() == set(paths), "both files to count as flushed")
    return flusher, *paths


@pytest.mark.parametrize("way", ["append", "overwrite", "replace"])
def test_a_file_that_was_written_since_is_flushed_again(flushed, way):
    flusher, one, other = flushed
    if way == "replace":
        os.unlink(one)
    with open(one, {"append": "ab", "overwrite": "r+b", "replace": "wb"}[way]) as file:
        file.write(b"more")
    assert flusher.flush([one, other]).keys() == {other}


def test_a_file_that_cannot_be_opened_is_an_error_until_it_can(flushed):
    flusher, one, other = flushed
    os.unlink(one)
    flusher.flush([one])
    with pytest.raises(FileNotFoundError):
        flusher.check(one)
    os.rename(other, one)
    flusher.flush([one])
    flusher.check(one)
