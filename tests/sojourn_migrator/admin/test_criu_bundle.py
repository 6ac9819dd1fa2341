"""A bundle of this machine's CRIU, and files that are none."""

import io
import json
import subprocess
import zipfile

import pytest

from sojourn.errors import SojournError
from sojourn_migrator.admin import criu_bundle
from sojourn_migrator.criu import installation


@pytest.fixture(scope="module")
def packed():
    return criu_bundle.pack(installation.chosen())


def amended(packed, files=(), **manifest):
    with zipfile.ZipFile(io.BytesIO(packed)) as old, zipfile.ZipFile(data := io.BytesIO(), "w") as new:
        new.writestr("manifest.json", json.dumps(json.loads(old.read("manifest.json")) | manifest))
        for name in ("criu", *files):
            new.writestr(name, b"")
    return data.getvalue()


def test_it_runs_where_there_is_no_other_library(packed, tmp_path):
    unpacked = criu_bundle.unpack(packed, "It", tmp_path)
    command = [part.removeprefix(str(tmp_path)) for part in unpacked.command]
    done = subprocess.run(["chroot", tmp_path, *command, "--version"], capture_output=True, text=True, check=False)
    assert f"Version: {installation.chosen().version}" in done.stdout, done.stderr
    assert criu_bundle.unpack(packed, "It", tmp_path) == unpacked


def test_a_wrong_one_is_named_and_leaves_nothing(packed, tmp_path):
    middle = len(packed) // 2
    for data, words in (
        (b"", "is no bundle"),
        (packed[:middle], "is no bundle"),
        (packed[:middle] + bytes([packed[middle] ^ 1]) + packed[middle + 1 :], "is damaged"),
        (amended(packed, format=2), "format 2, from a later Sojourn"),
        (amended(packed, machine="m68k"), "is for .m68k."),
        (amended(packed, ["lib/../../outside"]), "it has a file"),
        (amended(packed, ["/outside"]), "it has a file"),
        (amended(packed, [f"lib/{number}" for number in range(criu_bundle.MAX_FILES)]), "2,000 files"),
    ):
        with pytest.raises(SojournError, match=words):
            criu_bundle.unpack(data, "It", tmp_path)
    assert list(tmp_path.iterdir()) == []
