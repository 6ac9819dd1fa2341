"""Lets a keeper import this host's modules even after the home's folders have covered Sojourn's installation.

A keeper imports some modules only when it needs them. It runs as root, so no module may come from a served folder.
"""

import os
import sys
from collections.abc import Callable
from importlib.abc import PathEntryFinder
from importlib.machinery import EXTENSION_SUFFIXES, SOURCE_SUFFIXES, ExtensionFileLoader, FileFinder, SourceFileLoader
from pathlib import Path

from sojourn_migrator.linux import detached_mounts, syscalls

_LOADERS = ((ExtensionFileLoader, EXTENSION_SUFFIXES), (SourceFileLoader, SOURCE_SUFFIXES))


def keep_importable(will_be_covered: Callable[[bytes], bool], spare_folder: Path) -> None:
    """Mount each folder of `sys.path` that will be covered below a spare folder, and import from there instead."""
    places: dict[Path, Path] = {}
    for folder in dict.fromkeys(map(Path, filter(os.path.isabs, sys.path))):
        if will_be_covered(bytes(folder)) or will_be_covered(bytes(folder.resolve())):
            places[folder] = place = spare_folder / str(len(places))
            place.mkdir(parents=True)
            if folder.is_dir():
                syscalls.mount(bytes(folder), bytes(place), flags=syscalls.MS_BIND)
                detached_mounts.change(bytes(place), on=detached_mounts.READ_ONLY)

    def find_in_place(entry: str) -> PathEntryFinder:
        for folder in (Path(entry), *Path(entry).parents):
            if folder in places:
                return FileFinder(str(places[folder] / Path(entry).relative_to(folder)), *_LOADERS)
        raise ImportError

    if places:
        sys.path_hooks.insert(0, find_in_place)
        sys.path_importer_cache.clear()
