"""Fetching CRIU from a mirror that the administrator names."""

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
