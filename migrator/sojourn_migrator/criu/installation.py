"""Which CRIU this host uses, as `sojourn setup` recorded it, and the pycriu that belongs to it."""

import importlib
import importlib.util
import os
import subprocess
import sys
from typing import Annotated, Any

import msgspec

from sojourn.config.paths import CRIU_FOLDER
from sojourn.errors import SojournError, explain
from sojourn.model.record import Record

CHOICE_FILE = CRIU_FOLDER / "choice.json"
FORMAT_VERSION = 1


class CriuInstallation(Record, frozen=True):
    command: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    pycriu: str  # the package's folder
    version: str
    format: int = FORMAT_VERSION

    def module(self, name: str) -> Any:
        """A module of pycriu's. It is not on PyPI, and the folder around it may hold another Python's packages."""
        if "pycriu" not in sys.modules:
            # Empty packages stand in for pycriu's own, which load every image format: a tenth of a second for each pod.
            for package, folder in (("pycriu", self.pycriu), ("pycriu.images", f"{self.pycriu}/images")):
                spec = importlib.util.spec_from_loader(package, None, is_package=True)
                assert spec is not None
                spec.submodule_search_locations = [folder]
                sys.modules[package] = importlib.util.module_from_spec(spec)
            sys.path.append(f"{self.pycriu}/images")  # its generated modules import each other by bare names
        try:
            return importlib.import_module(f"pycriu.{name}")
        except (ImportError, TypeError) as error:
            raise SojournError(f"The pycriu in {self.pycriu} does not load: {explain(error)}.") from None


def chosen() -> CriuInstallation:
    try:
        build = msgspec.json.decode(CHOICE_FILE.read_bytes(), type=CriuInstallation)
    except FileNotFoundError:
        raise SojournError("No CRIU has been set up on this host. Run `sojourn setup` as root.") from None
    except (OSError, msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise SojournError(f"Cannot read {CHOICE_FILE}: {explain(error)}. Run `sojourn setup` as root.") from None
    if build.format > FORMAT_VERSION:
        problem = f"{CHOICE_FILE} is of format {build.format}, from a later Sojourn; this one reads {FORMAT_VERSION}."
        raise SojournError(f"{problem} Run `sojourn setup` as root.")
    if not os.path.exists(build.command[0]):
        raise SojournError(f"{build.command[0]} has gone. Run `sojourn setup` as root.")
    return build


def choose(build: CriuInstallation) -> None:
    CRIU_FOLDER.mkdir(parents=True, exist_ok=True)
    draft = CHOICE_FILE.with_suffix(".new")
    draft.write_bytes(msgspec.json.encode(build))
    draft.chmod(0o644)
    # With the CRIU that it names: after a power cut, new files may be empty, and no migrator would start.
    subprocess.run(["sync", "--file-system", draft], check=False)
    draft.rename(CHOICE_FILE)
