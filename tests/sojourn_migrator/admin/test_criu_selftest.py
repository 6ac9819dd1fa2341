"""Only a CRIU of a known version that passes real moves is accepted, and the self-test leaves nothing behind."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from sojourn.config.paths import STATE_FOLDER
from sojourn.errors import SojournError
from sojourn.system.cgroups import UNIFIED, mounts
from sojourn_migrator.admin import criu_bundle, criu_debian, criu_selftest
from sojourn_migrator.criu import installation
from tests.cluster.lab import until

CALLER = """
from sojourn_migrator.admin import criu_selftest
from sojourn_migrator.criu import installation
criu_selftest.run(installation.chosen())
"""
# This runs the self-test's moves with a tracker that takes every page to be clean once it has been sent.
BLIND_TRACKER = """
import runpy, sys
from sojourn_migrator.linux.ranges import Ranges
from sojourn_migrator.memory import dirty_tracking
kind, scans = getattr(dirty_tracking, sys.argv[1]), []
def scan(tracker, areas, *, running, real=kind.scan):
    present = real(tracker, areas, running=running)
    tracker.dirty = Ranges() if scans else tracker.dirty
    scans.append(present)
    return present
kind.scan = scan
runpy.run_module("sojourn_migrator.admin.criu_test_moves", run_name="__main__")
"""
# This gives a command a state folder and a /usr/local of its own, and no apt.
ON_NEW_HOST = f"""
mount --bind "$HOST/state" {STATE_FOLDER}; mount --bind "$HOST/local" /usr/local
mount --bind /bin/false /usr/bin/apt-get
exec "$@"
"""
UNKNOWN = r"works only with CRIU 4\.2\.x, and this is 4\.1\.1"


@pytest.fixture(scope="module")
def debian_13(tmp_path_factory):
    """The real CRIU 4.1.1 of Debian 13."""
    return criu_debian.installation_in(criu_debian.download(None, "trixie", tmp_path_factory.mktemp("trixie")))


class Host:
    """Runs `sojourn` with a state folder of its own, and with a system CRIU that the test installs."""

    def __init__(self, folder):
        self.state, self.local = folder / "state", folder / "local"
        self.choice = self.state / "criu/choice.json"
        self.choice.parent.mkdir(parents=True)
        (self.local / "sbin").mkdir(parents=True)

    def install(self, criu):
        """Install a CRIU as a package manager would, over the one that is there."""
        libraries, pycriu = self.local / "lib" / criu.version, self.local / "lib/python3/dist-packages/pycriu"
        for source, folder in ((criu.command[2], libraries), (criu.pycriu, pycriu)):
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(source, folder, symlinks=True)
        program = shutil.copy(criu.command[-1], self.local / "sbin")
        inside = Path("/usr/local/lib", criu.version)
        patch = "--set-interpreter", inside / Path(criu.command[0]).name, "--force-rpath", "--set-rpath", inside
        subprocess.run(["patchelf", *patch, program], check=True)

    def sojourn(self, *arguments):
        command = "unshare", "--mount", "sh", "-ec", ON_NEW_HOST, "sh", Path(sys.executable).with_name("sojourn")
        environment = {"HOST": str(self.state.parent), "PATH": "/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"}
        done = subprocess.run([*command, *arguments], env=environment, capture_output=True, text=True, check=False)
        return done.returncode, done.stdout + done.stderr


def test_the_self_test_moves_a_task_with_both_trackers():
    assert criu_selftest.run(installation.chosen()).endswith("by write protection and by hashes")


@pytest.mark.parametrize("tracker", ["WriteProtectTracker", "HashTracker"])
def test_the_self_test_notices_a_tracker_that_misses_a_write(tracker):
    criu = msgspec.json.encode(installation.chosen())
    done = subprocess.run([sys.executable, "-c", BLIND_TRACKER, tracker], input=criu, capture_output=True, check=False)
    assert done.returncode == 1
    assert b"The audit found that process" in done.stderr


def test_no_task_is_dumped_with_an_unknown_criu_that_an_older_release_has_chosen():
    criu = msgspec.json.encode(replace(installation.chosen(), version="4.3"))
    command = sys.executable, "-m", "sojourn_migrator.admin.criu_test_moves"  # These moves check no version themselves.
    done = subprocess.run(command, input=criu, capture_output=True, check=False)
    assert b"Sojourn works only with CRIU 4.2.x, and this is 4.3. Let it finish" in done.stderr


def test_debian_13s_criu_is_rejected_even_under_a_false_version(debian_13):
    with pytest.raises(SojournError, match=UNKNOWN):
        criu_selftest.run(replace(debian_13, version="4.2.1"))


def test_a_known_criu_with_the_bindings_of_another_version_fails_the_moves(debian_13):
    with pytest.raises(SojournError, match="compat_nr_pages"):
        criu_selftest.run(replace(installation.chosen(), pycriu=debian_13.pycriu))


def test_a_bundle_of_an_unknown_version_is_refused_and_not_unpacked(debian_13, tmp_path):
    with pytest.raises(SojournError, match=r"The bundle of h1 has CRIU '4\.1\.1'.*on the host that made the bundle"):
        criu_bundle.unpack(criu_bundle.pack(debian_13), "The bundle of h1", tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_suite_with_an_unknown_version_is_refused_with_a_way_forward(debian_13, tmp_path, monkeypatch):
    def download(mirror, suite, work):
        return shutil.copytree(Path(debian_13.command[-1]).parents[2], work / "criu_4.1.1", symlinks=True)

    monkeypatch.setattr(criu_debian, "download", download)
    monkeypatch.setattr(criu_debian, "CRIU_FOLDER", tmp_path)
    with pytest.raises(SojournError, match=f"{UNKNOWN}.*snapshot archive"):
        criu_debian.fetch(None)
    assert not list(tmp_path.iterdir())


def test_the_systems_criu_is_used_only_if_known_and_an_upgrade_of_its_package_changes_nothing(debian_13, tmp_path):
    host = Host(tmp_path)
    host.install(debian_13)
    status, said = host.sojourn("setup")
    assert status == 1
    assert "The system's CRIU cannot be used. Sojourn works only with CRIU 4.2.x, and this is 4.1.1." in said
    assert "Give --bundle" in said
    assert not host.choice.exists()

    host.install(known := installation.chosen())
    assert f"The system's CRIU ({known.version}) moved a task" in host.sojourn("setup")[1]
    host.install(debian_13)
    assert f"ok      criu           CRIU {known.version} moved a task" in host.sojourn("doctor")[1]

    # Version 0.1.0 chose the system's own file, and also packed it into the host's bundle.
    pycriu = "/usr/local/lib/python3/dist-packages/pycriu"
    host.choice.write_bytes(msgspec.json.encode(replace(known, command=("/usr/local/sbin/criu",), pycriu=pycriu)))
    assert f"was CRIU {known.version} when it was set up, and is 4.1.1 now." in host.sojourn("doctor")[1]
    assert f"The CRIU that was set up before ({known.version}) moved a task" in host.sojourn("setup")[1]


@pytest.mark.alone
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_self_test_ends_its_pods(number):
    def traces():
        return {*Path(mounts()[UNIFIED]).glob("sojourn-trial-*"), *STATE_FOLDER.glob(f"{criu_selftest.FOLDER_PREFIX}*")}

    before = traces()
    with subprocess.Popen([sys.executable, "-c", CALLER], start_new_session=True, stderr=subprocess.DEVNULL) as caller:
        until(lambda: traces() - before, "the self-test to begin")
        os.killpg(caller.pid, number)
    until(lambda: not traces() - before, "its pods to go")


def test_a_self_test_that_is_terminated_ends_its_pods():
    state = Path(tempfile.mkdtemp(dir=STATE_FOLDER))  # Other tests' self-tests are then not taken for this one.
    program = f"""if True:
        import runpy, sojourn.config.paths as paths
        paths.STATE_FOLDER /= {state.name!r}
        runpy.run_module("sojourn_migrator.admin.criu_test_moves", run_name="__main__")
    """
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stderr=subprocess.PIPE) as test:
        test.stdin.write(msgspec.json.encode(installation.chosen()))
        test.stdin.close()
        folder = until(lambda: next(state.iterdir(), None), "its folder")
        until(criu_selftest.cgroup_of(folder).populated, "its first pod")
        test.terminate()
        assert b"was ended" in test.stderr.read()
    state.rmdir()
    assert not os.path.exists(criu_selftest.cgroup_of(folder).folder(UNIFIED))


def test_pods_of_the_first_release_are_known_to_keep_the_criu_that_is_replaced(tmp_path, monkeypatch):
    old, new = replace(installation.chosen(), version="4.1.1"), installation.chosen()
    monkeypatch.setattr(installation, "CHOICE_FILE", tmp_path / "choice.json")
    monkeypatch.setattr(installation, "PODS_FOLDER", tmp_path / "pods")
    installation.choose(old)
    (pod := tmp_path / "pods/abcd.0").mkdir(parents=True)
    for _ in range(2):
        installation.choose(new)
    assert (installation.of_pod(pod), installation.chosen()) == (old, new)
