"""Fetching CRIU from a mirror that the administrator names."""

import subprocess
import tempfile

import pytest

from sojourn.errors import SojournError
from sojourn_migrator.admin import criu_debian, setup


def test_the_named_mirror_is_used_and_is_refused_without_debians_signature(tmp_path, monkeypatch):
    monkeypatch.setattr(criu_debian, "CRIU_FOLDER", folder := tmp_path / "criu")
    (suite := tmp_path / "mirror/dists" / criu_debian.SUITE).mkdir(parents=True)
    (suite / "Release").write_text(f"Codename: {criu_debian.SUITE}\nComponents: main\n")
    with pytest.raises(SojournError, match="is not signed") as refusal:
        criu_debian.fetch(f"file:{tmp_path}/mirror")
    assert f"{tmp_path}/mirror" in str(refusal.value)
    assert not list(folder.iterdir())


@pytest.mark.parametrize("mirror", ["mirror.example/debian", "[trusted=yes] file:/debian", "file:/debian\ndeb"])
def test_a_mirror_that_is_not_a_url_is_refused_before_apt_runs(mirror):
    with pytest.raises(SojournError, match="is not the URL of a mirror"):
        setup.install_criu(mirror, None)


@pytest.fixture
def snapshot(tmp_path):
    """An empty mirror whose signature has expired, as that of a snapshot has, and the keyring that verifies it."""
    (suite := tmp_path / "mirror/dists" / criu_debian.SUITE).mkdir(parents=True)
    dates = "Date: Mon, 01 Jan 2024 00:00:00 UTC\nValid-Until: Mon, 08 Jan 2024 00:00:00 UTC"
    (suite / "Release").write_text(f"Codename: {criu_debian.SUITE}\n{dates}\nSHA256:\n {'0' * 64} 0 other\n")
    with tempfile.TemporaryDirectory() as home:  # The path of the agent's socket must be short.
        gpg = ["gpg", "--homedir", home, "--batch", "--quiet", "--passphrase", ""]
        subprocess.run([*gpg, "--quick-generate-key", "archive", "ed25519"], check=True)
        subprocess.run([*gpg, "--clearsign", "--output", suite / "InRelease", suite / "Release"], check=True)
        subprocess.run([*gpg, "--export", "--output", tmp_path / "keyring.gpg"], check=True)
        subprocess.run(["gpgconf", "--homedir", home, "--kill", "gpg-agent"], check=True)
    (tmp_path / "work").mkdir()
    return f"file:{tmp_path}/mirror", tmp_path / "keyring.gpg"


@pytest.mark.root
def test_a_keyring_without_the_suites_key_is_named_with_a_way_out(snapshot, tmp_path):
    with pytest.raises(SojournError, match=r"is too old\. Install the package debian-archive-keyring of Debian's"):
        criu_debian.download(snapshot[0], criu_debian.SUITE, tmp_path / "work")


@pytest.mark.root
def test_a_named_mirror_may_be_an_expired_snapshot(snapshot, tmp_path, monkeypatch):
    (config := tmp_path / "apt.conf").write_text(f'Dir::Etc::Parts "{tmp_path}/work";')  # This resets apt's options.
    monkeypatch.setenv("APT_CONFIG", str(config))
    monkeypatch.setattr(criu_debian, "KEYRING", snapshot[1])
    with pytest.raises(SojournError, match="Unable to locate package criu"):  # apt has accepted the mirror.
        criu_debian.download(snapshot[0], criu_debian.SUITE, tmp_path / "work")
