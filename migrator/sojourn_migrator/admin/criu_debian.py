"""Finds the system's CRIU, and fetches Debian's without touching the system's packages."""

import os
import re
import shutil
import tempfile
from pathlib import Path

from sojourn.config.paths import CRIU_FOLDER
from sojourn.errors import SojournError
from sojourn_migrator.admin import run_program
from sojourn_migrator.criu import versions
from sojourn_migrator.criu.installation import CriuInstallation

SUITE = "forky"
SNAPSHOT_DAY = "2026-10-30"  # On this day, the suite had a version of CRIU that is in `versions.KNOWN`.
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_STEP_SECONDS = 600
# These are the words of gpgv and of sqv, one of which apt uses.
_MISSING_KEY = re.compile(r"NO_PUBKEY|Missing key|EXPKEYSIG")


def system_installation() -> CriuInstallation | None:
    criu = shutil.which("criu", path=f"{os.environ.get('PATH', '')}:/usr/local/sbin:/usr/sbin:/sbin")
    if criu is None:
        return None
    versions.require_known(version := versions.reported_by((criu,)))
    # A CRIU that was built from source has its bindings under /usr/local, perhaps beside those of an older package.
    prefix = Path("/usr/local" if criu.startswith("/usr/local/") else "/usr")
    # Given that prefix, Debian's pip installs under /usr/local/local.
    roots = (prefix / "local", prefix) if prefix.name == "local" else (prefix,)
    found = (path for root in roots for path in root.glob("lib*/python3*/*-packages/pycriu"))
    if (pycriu := next(found, None)) is None:
        raise SojournError(f"Its Python bindings (python3-pycriu or python3-criu) are not installed under {prefix}.")
    return CriuInstallation((criu,), str(pycriu), version)


def fetch(mirror: str | None) -> CriuInstallation:
    """Download Debian's CRIU and, if its version is known to work, keep it in Sojourn's own folder."""
    CRIU_FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CRIU_FOLDER, prefix=".fetch-") as scratch:
        unpacked = download(mirror, SUITE, Path(scratch))
        try:
            versions.require_known(installation_in(unpacked).version)
        except SojournError as error:
            snapshot = f"give --mirror the URL of Debian's snapshot archive for {SNAPSHOT_DAY}"
            raise SojournError(f"{error} Upgrade Sojourn, or {snapshot}.") from None
        # Running keepers refer to their CRIU by its path, so an existing folder is never replaced.
        if not (root := CRIU_FOLDER / unpacked.name).exists():
            unpacked.rename(root)
            root.chmod(0o755)
    return installation_in(root)


def download(mirror: str | None, suite: str, work: Path) -> Path:
    """Unpack a suite's CRIU and its libraries below the empty folder `work`, and return their root.

    apt verifies the packages by Debian's signatures. They include their own libc, so they also run on an older system.
    """
    if not shutil.which("apt-get") or not KEYRING.exists():
        raise SojournError("Fetching it needs apt-get and the package debian-archive-keyring.")
    archives = work / "cache/archives"
    for folder in (work / "lists/partial", archives / "partial"):
        folder.mkdir(parents=True)
    (work / "status").touch()
    # The signature of a snapshot expires after a week, so a mirror that the administrator names may be out of date.
    source = f"check-valid-until=no] {mirror}" if mirror else f"] {system_mirror()}"
    (work / "sources.list").write_text(f"deb [signed-by={KEYRING} {source} {suite} main\n")
    settings = {
        "Dir::Etc::SourceList": work / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": work / "lists",
        "Dir::State::Status": work / "status",
        "Dir::Cache": work / "cache",
        "APT::Sandbox::User": "root",
        "APT::Update::Error-Mode": "any",
    }
    apt = ["apt-get", "-qq", "-y", *(f"-o{name}={value}" for name, value in settings.items())]
    try:
        _run([*apt, "update"])
    except SojournError as error:
        if not _MISSING_KEY.search(str(error)):
            raise
        problem = f"{KEYRING} has no valid key that signs {suite} on this mirror. If the mirror is Debian's, that file"
        remedy = "Install the package debian-archive-keyring of Debian's current release."
        raise SojournError(f"{problem} is too old. {remedy} {error}") from None
    _run([*apt, "--download-only", "--no-install-recommends", "install", "criu"])
    _run([*apt, "download", "python3-pycriu"], archives)
    root = work / re.sub(r"[^\w.-]", "_", next(archives.glob("criu_*.deb")).stem)
    for package in archives.glob("*.deb"):
        _run(["dpkg", "-x", str(package), str(root)])
    return root


def installation_in(root: Path) -> CriuInstallation:
    """Describe the CRIU that `download` has unpacked."""
    loader = next(root.glob("usr/lib/*-linux-gnu*/ld-linux*.so.*"))
    command = (str(loader), "--library-path", str(loader.parent), str(root / "usr/sbin/criu"))
    return CriuInstallation(command, str(root / "usr/lib/python3/dist-packages/pycriu"), versions.reported_by(command))


def system_mirror() -> str:
    """Return the URL of the Debian mirror that this system's apt uses."""
    listing = _run(["apt-get", "update", "--print-uris"])
    mirrors = re.findall(r"^'(\S+/debian)/dists/[\w-]+/InRelease'", listing, re.MULTILINE)
    codenames = "bullseye|bookworm|trixie|forky|sid|stable|testing"
    # Vendors' own archives are often named debian too, but only a mirror has an -updates suite.
    with_updates = re.findall(rf"^'(\S+)/dists/(?:{codenames})-updates/InRelease'", listing, re.MULTILINE)
    for mirror in with_updates + mirrors:
        return str(mirror)
    raise SojournError("This system uses no Debian mirror. Name one with --mirror URL.")


def _run(command: list[str], folder: Path | None = None) -> str:
    return run_program.run(command, _STEP_SECONDS, folder)
