"""Packs and unpacks bundles: zip files with CRIU, pycriu, CRIU's libraries and their loader.

A bundle brings all that it needs, so hosts with different distributions can run the same CRIU.
"""

import hashlib
import io
import platform
import re
import subprocess
import tempfile
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

import msgspec

from sojourn.config.paths import BUNDLE_FILE, CRIU_FOLDER
from sojourn.errors import ErrorKind, SojournError, explain, format_too_new
from sojourn.model.record import Record
from sojourn.system.atomic_file import write
from sojourn.text import MIB, quoted
from sojourn_migrator.criu import versions
from sojourn_migrator.criu.installation import CriuInstallation

FORMAT_VERSION = 1
MAX_BYTES, MAX_FILES = 256 * MIB, 2000  # MAX_BYTES limits both the packed and the unpacked size.
_MANIFEST, _PROGRAM, _LOADER = "manifest.json", "criu", "lib/ld.so"
_ALLOWED_NAME = re.compile(r"criu|manifest\.json|(lib|pycriu)(/\w[\w.+-]*){1,4}")
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)
_DAMAGE_ERRORS = (*_ZIP_ERRORS, KeyError, ValueError, msgspec.DecodeError, OSError)


class BundleManifest(Record, frozen=True):
    """A bundle's manifest.json, which says what CRIU the bundle contains and on which architecture it runs."""

    format: int
    version: str  # CRIU's version
    machine: str
    digest: str  # the SHA-256 of the criu executable


def own_digest() -> str | None:
    """Return the SHA-256 of this host's own bundle, or None if it has no bundle."""
    return _digest(BUNDLE_FILE.read_bytes()) if BUNDLE_FILE.exists() else None


def read(path: Path) -> bytes:
    """Read a bundle's file. An oversized file is read only far enough for `unpack` to refuse it."""
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


def save_own(criu: CriuInstallation, data: bytes | None = None) -> None:
    """Make this host's bundle contain `criu`. Pass `data` if `criu` came from a bundle, to save that very bundle."""
    if data is None:
        with suppress(*_DAMAGE_ERRORS), zipfile.ZipFile(BUNDLE_FILE) as archive:
            if all(archive.read(name) == path.read_bytes() for name, path in _own_files(criu).items()):
                return
        data = pack(criu)
    write(BUNDLE_FILE, data)


def _own_files(criu: CriuInstallation) -> dict[str, Path]:
    """Return CRIU's program and its bindings, by their names in a bundle."""
    bindings = sorted(Path(criu.pycriu).rglob("*.py"))
    return {_PROGRAM: Path(criu.command[-1])} | {f"pycriu/{path.relative_to(criu.pycriu)}": path for path in bindings}


def pack(criu: CriuInstallation) -> bytes:
    program = Path(criu.command[-1])
    files = {_PROGRAM: program, **_libraries(criu), **_own_files(criu)}
    manifest = BundleManifest(FORMAT_VERSION, criu.version, platform.machine(), _digest(program.read_bytes()))
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo(_MANIFEST), msgspec.json.encode(manifest))
        for name, path in files.items():
            archive.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def unpack(data: bytes, origin: str, folder: Path = CRIU_FOLDER) -> CriuInstallation:
    """Check a bundle and unpack it below `folder`. `origin` names the bundle in error messages.

    Running keepers refer to their CRIU by its path, so each bundle gets a folder of its own, which is never replaced.
    """
    manifest, files = _contents(data, origin)
    if not (root := folder / f"bundle-{_digest(data)[:12]}").exists():
        with tempfile.TemporaryDirectory(dir=folder, prefix=".unpack-") as scratch:
            for name, content in files.items():
                (path := Path(scratch, "root", name)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
                path.chmod(0o755 if name in (_PROGRAM, _LOADER) else 0o644)
            # Without this, a power cut after the rename could leave the files empty.
            subprocess.run(["sync", "--file-system", scratch], check=False)
            Path(scratch, "root").rename(root)
    loader = (str(root / _LOADER), "--library-path", str(root / "lib")) if _LOADER in files else ()
    return CriuInstallation((*loader, str(root / _PROGRAM)), str(root / "pycriu"), manifest.version)


def _contents(data: bytes, origin: str) -> tuple[BundleManifest, dict[str, bytes]]:
    """Return a bundle's manifest and its files by name. Refuse a bundle that is damaged or does not suit this host."""
    problem = f"{origin} has more than {MAX_BYTES // MIB} MiB or {MAX_FILES:,} files."
    too_large = SojournError(problem, ErrorKind.REFUSED)
    if len(data) > MAX_BYTES:
        raise too_large
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entries = [entry for entry in archive.infolist() if not entry.is_dir()]
            if len(entries) > MAX_FILES or sum(entry.file_size for entry in entries) > MAX_BYTES:
                raise too_large
            if _MANIFEST not in archive.namelist() or _PROGRAM not in archive.namelist():
                raise ValueError(f"it lacks {_MANIFEST} or {_PROGRAM}")
            manifest = _manifest(archive)
            if manifest.format != FORMAT_VERSION:
                raise format_too_new(origin, manifest.format, FORMAT_VERSION, ErrorKind.USAGE)
            if manifest.machine != platform.machine():
                problem = f"{origin} is for {quoted(manifest.machine)}, and this host is {platform.machine()}."
                raise SojournError(f"{problem} Tasks cannot move between the two.", ErrorKind.REFUSED)
            if versions.without_patch_number(manifest.version) not in versions.KNOWN:
                problem = f"{origin} has CRIU {quoted(manifest.version)}, and Sojourn works only with"
                remedy = "Run `sojourn setup` with this version of Sojourn on the host that made the bundle."
                raise SojournError(f"{problem} {versions.KNOWN_IN_WORDS}. {remedy}", ErrorKind.REFUSED)
            for entry in entries:
                if not _ALLOWED_NAME.fullmatch(entry.filename):
                    raise ValueError(f"it has a file {quoted(entry.filename)}")
            return manifest, {entry.filename: archive.read(entry) for entry in entries}
    except _DAMAGE_ERRORS as error:
        problem = f"{origin} is damaged, or is no bundle: {explain(error)}."
        raise SojournError(f"{problem} Copy {BUNDLE_FILE} from a host that is set up.", ErrorKind.USAGE) from None


def _manifest(archive: zipfile.ZipFile) -> BundleManifest:
    return msgspec.json.decode(archive.read(_MANIFEST), type=BundleManifest)


def _libraries(criu: CriuInstallation) -> dict[str, Path]:
    """Return CRIU's shared libraries and loader, by their names in a bundle. A static program has none.

    The loader itself lists them, as it does for ldd; see ld.so(8).
    """
    environment = {"LD_TRACE_LOADED_OBJECTS": "1"}
    listing = subprocess.run(criu.command, env=environment, capture_output=True, text=True, check=False).stdout
    libraries = re.findall(r"^\t(?:(\S+) => )?(/.*) \(0x[0-9a-f]+\)$", listing, re.MULTILINE)
    return {f"lib/{name}" if name and "/" not in name else _LOADER: Path(path) for name, path in libraries}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
