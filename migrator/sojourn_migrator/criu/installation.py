"""Records which CRIU `sojourn setup` chose for this host, and loads the pycriu that belongs to it."""

import importlib
import importlib.util
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec

from sojourn.config.paths import CRIU_FOLDER, PODS_FOLDER
from sojourn.errors import SojournError, explain
from sojourn.model.record import Record

CHOICE_FILE = CRIU_FOLDER / "choice.json"
FORMAT_VERSION = 1
_POD_FILE = "criu.json"  # In a pod's folder, this names the CRIU that the pod's keeper runs for as long as it lives.


class CriuInstallation(Record, frozen=True):
    """Says how to run one installed CRIU, and where its Python bindings (pycriu) are."""

    command: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    pycriu: str  # The folder of the pycriu package.
    version: str
    format: int = FORMAT_VERSION

    def module(self, name: str) -> Any:
        """Import a module of pycriu by its location.

        pycriu is not on PyPI. Its parent folder stays off `sys.path`, because it may hold another Python's packages.
        """
        if "pycriu" not in sys.modules:
            # Empty packages stand in for pycriu's own, which load every image format and would add a tenth of a second
            # to the start of each pod.
            for package, folder in (("pycriu", self.pycriu), ("pycriu.images", f"{self.pycriu}/images")):
                spec = importlib.util.spec_from_loader(package, None, is_package=True)
                assert spec is not None
                spec.submodule_search_locations = [folder]
                sys.modules[package] = importlib.util.module_from_spec(spec)
            sys.path.append(f"{self.pycriu}/images")  # Its generated modules import each other by bare names.
        try:
            return importlib.import_module(f"pycriu.{name}")
        except (ImportError, TypeError) as error:
            raise SojournError(f"The pycriu in {self.pycriu} does not load: {explain(error)}.") from None


def chosen() -> CriuInstallation:
    """Return the CRIU that `sojourn setup` chose, or raise an error that says how to set one up."""
    try:
        criu = msgspec.json.decode(CHOICE_FILE.read_bytes(), type=CriuInstallation)
    except FileNotFoundError:
        raise SojournError("No CRIU has been set up on this host. Run `sojourn setup` as root.") from None
    except (OSError, msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise SojournError(f"Cannot read {CHOICE_FILE}: {explain(error)}. Run `sojourn setup` as root.") from None
    if criu.format > FORMAT_VERSION:
        problem = f"{CHOICE_FILE} is of format {criu.format}, from a later Sojourn; this one reads {FORMAT_VERSION}."
        raise SojournError(f"{problem} Run `sojourn setup` as root.")
    if not os.path.exists(criu.command[0]):
        raise SojournError(f"{criu.command[0]} is missing. Run `sojourn setup` as root.")
    return criu


def of_pod(folder: Path) -> CriuInstallation | None:
    """Return a pod's CRIU, or None if it is still the host's."""
    with suppress(FileNotFoundError):
        return msgspec.json.decode((folder / _POD_FILE).read_bytes(), type=CriuInstallation)
    return None


def record_for_pod(folder: Path, criu: CriuInstallation) -> None:
    (folder / _POD_FILE).write_bytes(msgspec.json.encode(criu))


def choose(criu: CriuInstallation) -> None:
    """Record this CRIU as the one that the host uses."""
    CRIU_FOLDER.mkdir(parents=True, exist_ok=True)
    for pod in PODS_FOLDER.glob("*"):  # Version 0.1.0 did not record its pods' CRIU, which is the one being replaced.
        with suppress(FileNotFoundError, msgspec.DecodeError):
            if not (pod / _POD_FILE).exists():
                record_for_pod(pod, msgspec.json.decode(CHOICE_FILE.read_bytes(), type=CriuInstallation))
    draft = CHOICE_FILE.with_suffix(".new")
    draft.write_bytes(msgspec.json.encode(criu))
    draft.chmod(0o644)
    # Sync the whole file system, so that CRIU's own files are on disk too. After a power cut, new files may otherwise
    # be empty, and no migrator would start.
    subprocess.run(["sync", "--file-system", draft], check=False)
    draft.rename(CHOICE_FILE)
