"""SVE and SME state under Sojourn's real move path, with Debian's arm64 kernel and CRIU in one emulated guest.

`make qemu` runs this file. It needs qemu-system-arm, gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and cpio.
"""

import importlib.util
import json
import lzma
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sojourn_migrator.admin import criu_debian
from sojourn_migrator.criu import installation

pytestmark = pytest.mark.timeout(1800)
HERE, REPOSITORY = Path(__file__).parent, Path(__file__).parents[3]
COMPILER = "aarch64-linux-gnu-gcc"
LIBRARIES = "cryptography msgspec protobuf psutil pyroute2 pyzmq typing-extensions webencodings xxhash zstandard click"
MODULES = "veth tun nf_tables unix_diag inet_diag tcp_diag udp_diag af_packet_diag netlink_diag"
SITE = "usr/lib/python3/dist-packages"
INIT = f"""#!/system/bin/busybox sh
/system/bin/busybox mount --bind /system /system
cd /system
bin/busybox mount --move . /
exec bin/busybox chroot . /bin/busybox sh -c '
export PATH=/usr/bin:/bin
for mount in proc:/proc sysfs:/sys devtmpfs:/dev cgroup2:/sys/fs/cgroup tmpfs:/dev/shm devpts:/dev/pts; do
    mkdir -p ${{mount#*:}}; busybox mount -t ${{mount%:*}} none ${{mount#*:}}
done
mkdir -p /run /tmp /var/tmp
for module in {MODULES}; do busybox insmod /$module.ko; done
python3 /in_guest.py
busybox poweroff -f'
"""


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def unpack_debian(suite, work, wanted):
    """Unpack arm64 packages and what they depend on. `wanted` has the packages for each folder."""
    for folder in (work / "lists/partial", work / "cache"):
        folder.mkdir(parents=True)
    (work / "status").touch()
    (work / "sources.list").write_text(
        f"deb [signed-by={criu_debian.KEYRING}] {criu_debian.system_mirror()} {suite} main"
    )
    places = {"Etc::SourceList": "sources.list", "State::Lists": "lists", "State::Status": "status", "Cache": "cache"}
    apt = ["apt-get", "-qq", "-y", "-oDir::Etc::SourceParts=-", "-oAPT::Sandbox::User=root"]
    apt += ["-oAPT::Architecture=arm64", "-oAPT::Architectures=arm64"]
    apt += [f"-oDir::{name}={work / place}" for name, place in places.items()]
    run(*apt, "update")
    for folder, packages in wanted.items():
        folder.mkdir(parents=True)
        run(*apt, "--download-only", "--no-install-recommends", "install", *packages.split())
        for package in work.glob("cache/archives/*.deb"):
            run("dpkg", "-x", package, folder)
            package.unlink()


def add_sojourn(system):
    """Install this tree, with its C programs and its libraries for arm64. Python is too slow there to compile them."""
    platforms = (f"--platform=manylinux{kind}_aarch64" for kind in ("2014", "_2_28", "_2_34"))
    pip = sys.executable, "-m", "pip", "install", "-q", "--only-binary=:all:", "--python-version=3.11", *platforms
    run(*pip, "--constraint", REPOSITORY / "requirements.lock", "--target", system / SITE, *LIBRARIES.split())
    for package in ("src/sojourn", "migrator/sojourn_migrator"):
        shutil.copytree(REPOSITORY / package, system / SITE / Path(package).name)
    spec = importlib.util.spec_from_file_location("build_c", REPOSITORY / "migrator/build_c.py")
    spec.loader.exec_module(build_c := importlib.util.module_from_spec(spec))
    for name, (flags, sources) in build_c.PARTS.items():
        run(COMPILER, "-Os", *flags, "-o", name, *sources, cwd=system / SITE / "sojourn_migrator/native")
    run(sys.executable, "-m", "compileall", "-qq", system / "usr/lib/python3.11", system / SITE)


def build_guest(folder):
    """Return the kernel and the initramfs of a guest. Debian 12 has the Python of the tests, and forky has SME."""
    system, kernel = folder / "initramfs/system", folder / "kernel"
    criu = system / "var/lib/sojourn/criu/arm64"
    unpack_debian("bookworm", folder / "old", {system: "python3 busybox-static coreutils dash nftables libstdc++6"})
    unpack_debian(criu_debian.SUITE, folder / "new", {criu: "criu", kernel: "linux-image-cloud-arm64"})
    shutil.copytree(installation.chosen().pycriu, criu / SITE / "pycriu", dirs_exist_ok=True)
    for module in MODULES.split():
        (system / f"{module}.ko").write_bytes(lzma.decompress(next(kernel.rglob(f"{module}.ko.xz")).read_bytes()))
    add_sojourn(system)
    run(COMPILER, "-O1", "-static", "-o", system / "vectors", HERE / "vectors.c")
    run(COMPILER, "-O1", "-static", "-o", system / "vdso_handler", HERE.parent / "programs/vdso_handler.c")
    shutil.copy(HERE / "in_guest.py", system)
    for name in ("hosts", "resolv.conf", "hostname"):
        (system / "etc" / name).touch()
    (init := system.parent / "init").write_text(INIT)
    init.chmod(0o755)
    run("sh", "-c", "find . -path '*/share/doc' -prune -o -print | cpio --quiet -oH newc >../cpio", cwd=system.parent)
    return next(path for path in kernel.rglob("vmlinuz*") if not path.is_symlink()), folder / "cpio"


def boot(kernel, initramfs):
    """Run the guest, and return its console's text. Its clock counts instructions, so that no deadline is missed."""
    machine = "-machine virt -cpu max,pauth=off -m 1500 -icount shift=1,sleep=off -nographic -nic none -no-reboot"
    command = ["qemu-system-aarch64", *machine.split(), "-kernel", kernel, "-initrd", initramfs]
    with open(log := initramfs.with_name("console.log"), "wb") as console:
        run(*command, "-append", "quiet panic=-1", stdin=subprocess.DEVNULL, stdout=console, timeout=1500)
    return log.read_text(errors="replace")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    console = boot(*build_guest(folder := tmp_path_factory.mktemp("arm64")))
    assert "Traceback" not in console, console
    shutil.rmtree(folder)
    return dict(map(json.loads, re.findall(r"^outcome (.*)", console, re.MULTILINE)))


def test_the_self_test_passes(outcomes):
    assert outcomes["self-test"].endswith("found its dirty pages by hashes")


def test_a_thread_is_found_in_the_vdso_and_in_a_handler_that_has_interrupted_it(outcomes):
    assert [any(answers) for answers in zip(*outcomes["reading the clock"], strict=True)] == [True, False]
    assert outcomes["in the handler"] == [False, True]


def test_criu_alone_damages_a_thread_with_sve_state(outcomes):
    assert outcomes["bare CRIU"] == "lost."


@pytest.mark.parametrize("kind", ["z", "p", "s", "a"], ids=["vector", "predicate", "streaming", "za"])
def test_a_thread_with_live_state_is_refused_and_keeps_it(outcomes, kind):
    assert "(vectors) has data in the SVE or SME registers" in outcomes[kind]


def test_a_thread_with_its_own_vector_length_is_refused_and_keeps_it(outcomes):
    assert "vector length other than the host's default" in outcomes["l"]


@pytest.mark.parametrize("kind", ["u", "h"], ids=["only FPSIMD data", "in a signal handler"])
def test_a_thread_that_has_used_sve_moves_if_nothing_would_be_lost(outcomes, kind):
    assert outcomes[kind] == "moved"


def test_hosts_list_their_vector_lengths_and_a_copy_with_another_length_never_runs(outcomes):
    assert {"sve-vector-bits:512", "sme-vector-bits:256"} <= set(outcomes["flags"])
    assert "another SVE or SME vector length" in outcomes["other length"]
