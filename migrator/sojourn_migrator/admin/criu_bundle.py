"""A CRIU with its pycriu, its libraries and their loader, in one zip file that runs on any distribution."""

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
from sojourn.errors import ErrorKind, SojournError, explain, too_new
from sojourn.model.record import Record
from sojourn.system.atomic_file import put
from sojourn.text import MIB, quoted
from sojourn_migrator.criu.installation import CriuInstallation

FORMAT_VERSION = 1
MAX_BYTES, MAX_FILES = 256 * MIB, 2000  # packed or not
_MANIFEST, _PROGRAM, _LOADER = "manifest.json", "criu", "lib/ld.so"
_NAME = re.compile(r"criu|manifest\.json|(lib|pycriu)(/\w[\w.+-]*){1,4}")
_DAMAGE = (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError, RuntimeError, msgspec.DecodeError, OSError)


class Manifest(Record, frozen=True):
    format: int
    version: str
    machine: str
    digest: str  # SHA-256 of the program


def digest() -> str | None:
    """Of this host's own bundle."""
    return _digest(BUNDLE_FILE.read_bytes()) if BUNDLE_FILE.exists() else None


def read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


def keep(build: CriuInstallation, data: bytes | None = None) -> None:
    """Makes this host's bundle that of `build`. `data` is the one that it came from."""
    if data is None:
        with suppress(*_DAMAGE), zipfile.ZipFile(BUNDLE_FILE) as archive:
            if _manifest(archive).digest == _digest(Path(build.command[-1]).read_bytes()):
                return
        data = pack(build)
    put(BUNDLE_FILE, data)


def pack(build: CriuInstallation) -> bytes:
    program, pycriu = Path(build.command[-1]), Path(build.pycriu)
    files = {_PROGRAM: program, **_libraries(build)}
    files |= {f"pycriu/{path.relative_to(pycriu)}": path for path in sorted(pycriu.rglob("*.py"))}
    manifest = Manifest(FORMAT_VERSION, build.version, platform.machine(), _digest(program.read_bytes()))
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo(_MANIFEST), msgspec.json.encode(manifest))
        for name, path in files.items():
            archive.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def unpack(data: bytes, origin: str, folder: Path = CRIU_FOLDER) -> CriuInstallation:
    """Running keepers know their CRIU by its path, so each bundle has a folder of its own, which is never replaced."""
    manifest, files = _contents(data, origin)
    if not (root := folder / f"bundle-{_digest(data)[:12]}").exists():
        with tempfile.TemporaryDirectory(dir=folder, prefix=".unpack-") as scratch:
            for name, content in files.items():
                (path := Path(scratch, "root", name)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
                path.chmod(0o755 if name in (_PROGRAM, _LOADER) else 0o644)
            subprocess.run(["sync", "--file-system", scratch], check=False)  # after a power cut they might be empty
            Path(scratch, "root").rename(root)
    loader = (str(root / _LOADER), "--library-path", str(root / "lib")) if _LOADER in files else ()
    return CriuInstallation((*loader, str(root / _PROGRAM)), str(root / "pycriu"), manifest.version)


def _contents(data: bytes, origin: str) -> tuple[Manifest, dict[str, bytes]]:
    too_large = SojournError(
        f"{origin} has more than {MAX_BYTES // MIB} MiB or {MAX_FILES:,} files.", ErrorKind.REFUSED
    )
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
                raise too_new(origin, manifest.format, FORMAT_VERSION, ErrorKind.USAGE)
            if manifest.machine != platform.machine():
                problem = f"{origin} is for {quoted(manifest.machine)}, and this host is {platform.machine()}."
                raise SojournError(f"{problem} Tasks cannot move between the two.", ErrorKind.REFUSED)
            for entry in entries:
                if not _NAME.fullmatch(entry.filename):
                    raise ValueError(f"it has a file {quoted(entry.filename)}")
            return manifest, {entry.filename: archive.read(entry) for entry in entries}
    except _DAMAGE as error:
        problem = f"{origin} is damaged, or is no bundle: {explain(error)}."
        raise SojournError(f"{problem} Copy {BUNDLE_FILE} from a host that is set up.", ErrorKind.USAGE) from None


def _manifest(archive: zipfile.ZipFile) -> Manifest:
    return msgspec.json.decode(archive.read(_MANIFEST), type=Manifest)


def _libraries(build: CriuInstallation) -> dict[str, Path]:
    """As the loader finds them; see ld.so(8). A static program has none."""
    tracing = {"LD_TRACE_LOADED_OBJECTS": "1"}
    listing = subprocess.run(build.command, env=tracing, capture_output=True, text=True, check=False).stdout
    found = re.findall(r"^\t(?:(\S+) => )?(/.*) \(0x[0-9a-f]+\)$", listing, re.MULTILINE)
    return {f"lib/{name}" if name and "/" not in name else _LOADER: Path(path) for name, path in found}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
