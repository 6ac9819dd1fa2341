"""Finds the system's CRIU, and fetches Debian's newer one without touching the system's packages."""

import os
import re
import shutil
import tempfile
from pathlib import Path

from sojourn.config.paths import CRIU_FOLDER
from sojourn.errors import SojournError
from sojourn_migrator.admin import run_program
from sojourn_migrator.criu.installation import CriuInstallation

SUITE = "forky"
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_STEP_SECONDS = 600


def system_installation() -> CriuInstallation | None:
    criu = shutil.which("criu", path=f"{os.environ.get('PATH', '')}:/usr/local/sbin:/usr/sbin:/sbin")
    patterns = ("usr/lib*/python3*/*-packages/pycriu", "usr/local/lib*/python3*/*-packages/pycriu")
    pycriu = next((path for pattern in patterns for path in Path("/").glob(pattern)), None)
    return _installation((criu,), pycriu) if criu and pycriu else None


def fetch(mirror: str | None) -> CriuInstallation:
    """Download Debian's CRIU and unpack it into Sojourn's own folder.

    apt verifies the packages by Debian's signatures. They include their own libc, so they also run on an older system.
    """
    if not shutil.which("apt-get") or not _KEYRING.exists():
        advice = "Elsewhere, install CRIU 4.2 or later and its Python bindings, or give --bundle FILE."
        raise SojournError(f"Fetching CRIU needs apt-get and the package debian-archive-keyring. {advice}")
    CRIU_FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CRIU_FOLDER, prefix=".fetch-") as scratch:
        work, archives = Path(scratch), Path(scratch, "cache/archives")
        for folder in (work / "lists/partial", archives / "partial"):
            folder.mkdir(parents=True)
        (work / "status").touch()
        (work / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {mirror or _system_mirror()} {SUITE} main\n")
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
        _run([*apt, "update"])
        _run([*apt, "--download-only", "--no-install-recommends", "install", "criu"])
        _run([*apt, "download", "python3-pycriu"], archives)
        for package in archives.glob("*.deb"):
            _run(["dpkg", "-x", str(package), str(work / "root")])
        # Running keepers refer to their CRIU by its path, so an existing folder is never replaced.
        root = CRIU_FOLDER / re.sub(r"[^\w.-]", "_", next(archives.glob("criu_*.deb")).stem)
        if not root.exists():
            (work / "root").rename(root)
            root.chmod(0o755)
    loader = next(root.glob("usr/lib/*-linux-gnu*/ld-linux*.so.*"))
    command = (str(loader), "--library-path", str(loader.parent), str(root / "usr/sbin/criu"))
    return _installation(command, root / "usr/lib/python3/dist-packages/pycriu")


def _system_mirror() -> str:
    """Return the URL of the Debian mirror that this system's apt uses."""
    listing = _run(["apt-get", "update", "--print-uris"])
    mirrors = re.findall(r"^'(\S+/debian)/dists/[\w-]+/InRelease'", listing, re.MULTILINE)
    codenames = "bullseye|bookworm|trixie|forky|sid|stable|testing"
    # Vendors' own archives are often named debian too, but only a mirror has an -updates suite.
    with_updates = re.findall(rf"^'(\S+)/dists/(?:{codenames})-updates/InRelease'", listing, re.MULTILINE)
    for mirror in with_updates + mirrors:
        return str(mirror)
    raise SojournError("This system uses no Debian mirror. Name one with --mirror URL, or give --bundle FILE.")


def _installation(command: tuple[str, ...], pycriu: Path) -> CriuInstallation:
    match = re.search(r"Version: (\S+)", _run([*command, "--version"]))
    return CriuInstallation(command, str(pycriu), match[1] if match else "unknown")


def _run(command: list[str], folder: Path | None = None) -> str:
    return run_program.run(command, _STEP_SECONDS, folder)
