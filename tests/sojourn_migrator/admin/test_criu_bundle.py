"""A bundle of this machine's CRIU runs by itself, and files that are not valid bundles are refused."""

import io
import json
import subprocess
import zipfile
from pathlib import Path

import pytest

from sojourn.errors import SojournError
from sojourn_migrator.admin import criu_bundle
from sojourn_migrator.criu import installation


@pytest.fixture(scope="module")
def packed():
    return criu_bundle.pack(installation.chosen())


def altered(packed, files=(), **manifest):
    """Return a bundle of empty files, with these extra file names and these changes to the manifest."""
    with zipfile.ZipFile(io.BytesIO(packed)) as old, zipfile.ZipFile(data := io.BytesIO(), "w") as new:
        new.writestr("manifest.json", json.dumps(json.loads(old.read("manifest.json")) | manifest))
        for name in ("criu", *files):
            new.writestr(name, b"")
    return data.getvalue()


def test_an_unpacked_criu_runs_without_the_systems_libraries(packed, tmp_path):
    unpacked = criu_bundle.unpack(packed, "It", tmp_path)
    command = [part.removeprefix(str(tmp_path)) for part in unpacked.command]
    result = subprocess.run(["chroot", tmp_path, *command, "--version"], capture_output=True, text=True, check=False)
    assert f"Version: {installation.chosen().version}" in result.stdout, result.stderr
    assert criu_bundle.unpack(packed, "It", tmp_path) == unpacked


def test_a_bad_bundle_is_refused_with_its_fault_and_leaves_no_files(packed, tmp_path):
    middle = len(packed) // 2
    for data, message in (
        (b"", "is no bundle"),
        (packed[:middle], "is no bundle"),
        (packed[:middle] + bytes([packed[middle] ^ 1]) + packed[middle + 1 :], "is damaged"),
        (altered(packed, format=2), "format 2, from a later Sojourn"),
        (altered(packed, machine="m68k"), "is for .m68k."),
        (altered(packed, ["lib/../../outside"]), "it has a file"),
        (altered(packed, ["/outside"]), "it has a file"),
        (altered(packed, [f"lib/{number}" for number in range(criu_bundle.MAX_FILES)]), "2,000 files"),
    ):
        with pytest.raises(SojournError, match=message):
            criu_bundle.unpack(data, "It", tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_the_hosts_bundle_is_replaced_when_only_the_bindings_have_changed(packed, tmp_path, monkeypatch):
    monkeypatch.setattr(criu_bundle, "BUNDLE_FILE", bundle := tmp_path / "bundle.zip")
    bundle.write_bytes(packed)
    criu_bundle.save_own(criu := criu_bundle.unpack(packed, "It", tmp_path))
    assert bundle.read_bytes() == packed
    Path(criu.pycriu, "__init__.py").write_text("# newer")
    criu_bundle.save_own(criu)
    with zipfile.ZipFile(bundle) as archive:
        assert archive.read("pycriu/__init__.py") == b"# newer"
