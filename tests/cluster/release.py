"""Runs the last release on the hosts of a bare testbed, and upgrades them to this checkout."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from sojourn.config.paths import BUNDLE_FILE
from sojourn_testbed.base.installation import PREFIX
from sojourn_testbed.base.layout import roles_of
from tests.cluster.lab import PYTHON, until
from tests.cluster.test_joining import start_as_told, token

RELEASE = "098d253"
PACKAGES = f"{PREFIX}/lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
IS_RELEASE = f"import sojourn_migrator; print(sojourn_migrator.__file__.startswith('{PACKAGES}'))"


def build_release(scratch, target):
    """Build the release from this repository's history. This fails in a shallow clone."""
    repository, archive = Path(__file__).parents[2], scratch / "release.tar"
    subprocess.run(["git", "-C", repository, "archive", "--output", archive, RELEASE], check=True)
    (source := scratch / "release").mkdir()
    subprocess.run(["tar", "-xf", archive, "-C", source], check=True)
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target"]
    subprocess.run([sys.executable, "-m", "pip", *install, target, source], check=True, umask=0o022)


def found_cluster(lab, hosts):
    """On each host the release's packages hide this checkout's, until `upgrade` removes them."""
    shutil.copyfile(BUNDLE_FILE, lab.shared / "bundle.zip")
    for host in hosts:
        lab.sh(host, "sh", "-c", f"cp -a release/sojourn* {PACKAGES}")
        assert lab.sh(host, PYTHON, "-I", "-c", IS_RELEASE).stdout == "True\n"
        command = ("init", "--bundle", "bundle.zip") if host == "h1" else ("join", token(lab))
        start_as_told(lab, host, lab.sh(host, "sojourn", *command).stdout)


def upgrade(lab, host):
    """These hosts have no systemd, so the test stops and starts their daemons as that would."""
    for role in roles_of(host):
        os.kill(lab.daemon_pid(host, role), signal.SIGTERM)
        until(lambda role=role: not lab.cgroup(host, role).populated(), f"the {role} on {host} to stop")
    lab.sh(host, "sh", "-c", f"rm -r {PACKAGES}/sojourn*/")
    assert lab.sh(host, PYTHON, "-I", "-c", IS_RELEASE).stdout == "False\n"
    start_as_told(lab, host, lab.sh(host, "sojourn", "join").stdout)
