"""Doctor checks the files for etcd with the rights of the balancer's user."""

import os
import pwd
import tempfile
from pathlib import Path

import pytest

from sojourn.config.schema import EtcdSection
from sojourn.errors import SojournError
from sojourn_migrator.admin.doctor.etcd import check_files

ACCOUNT = pwd.getpwnam("nobody")
KEYS = ("secret_file", "password_file", "ca_file", "cert_file", "key_file")


@pytest.fixture
def settings():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        for key in KEYS:
            (path := Path(folder, key)).write_text("x" * 32)
            path.chmod(0o600)
            os.chown(path, ACCOUNT.pw_uid, -1)
        yield EtcdSection(user="balancer", **{key: f"{folder}/{key}" for key in KEYS})


@pytest.mark.parametrize("key", KEYS)
def test_a_file_that_only_root_can_read_is_named(settings, key):
    check_files(settings, ACCOUNT, has_unit=False)
    os.chown(path := getattr(settings, key), 0, 0)
    with pytest.raises(SojournError, match=f"^balancer.etcd.{key}, {path}, cannot be read by .* nobody[^\n]*$"):
        check_files(settings, ACCOUNT, has_unit=False)


def test_a_folder_that_the_unit_hides_is_named(settings):
    with pytest.raises(SojournError, match="secret_file, is in a folder that the balancer's unit hides"):
        check_files(settings, ACCOUNT, has_unit=True)


def test_a_short_or_missing_secret_is_named(settings):
    (path := Path(settings.secret_file)).write_text("short")
    with pytest.raises(SojournError, match="fewer than 32 bytes"):
        check_files(settings, ACCOUNT, has_unit=False)
    path.unlink()
    with pytest.raises(SojournError, match="secret_file, is missing"):
        check_files(settings, ACCOUNT, has_unit=False)
