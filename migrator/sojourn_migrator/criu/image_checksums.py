"""Detects damage to a folder of CRIU's images. All of its functions block.

CRIU's images have no checksums, and CRIU restores a wrong register or page without noticing.
"""

import os
from pathlib import Path

from xxhash import xxh3_64_intdigest

from sojourn.errors import SojournError
from sojourn.text import MIB


class ImageChecksums:
    """Records the size and checksums of each image in a folder, and later verifies the files against them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # The offset, length and digest of each part of each image.
        self._parts: dict[str, list[tuple[int, int, int]]] = {}
        self._sizes: dict[str, int] = {}

    @classmethod
    def of(cls, folder: Path) -> "ImageChecksums":
        """Return the checksums of the images that are in the folder now."""
        checksums = cls(folder)
        for path in folder.glob("*.img"):
            with open(path, "rb", buffering=0) as image:
                checksums.begin(path.name, size := os.fstat(image.fileno()).st_size)
                for offset in range(0, size, MIB):
                    checksums.record_part(path.name, offset, image.read(MIB))
        return checksums

    def begin(self, name: str, size: int) -> None:
        """Start the record of an image, replacing any earlier record of that name."""
        self._parts[name], self._sizes[name] = [], size

    def record_part(self, name: str, offset: int, data: bytes | memoryview) -> None:
        """Record the checksum of one part of an image."""
        self._parts[name].append((offset, len(data), xxh3_64_intdigest(data)))

    def check(self, *only: str, missing_ok: bool = False) -> None:
        """Raise an error if an image differs from its record. Check only the named images, if any are named."""
        for name in self._parts.keys() & (only or self._parts):
            try:
                with open(self._folder / name, "rb", buffering=0) as image:
                    fd, parts = image.fileno(), self._parts[name]
                    intact = (xxh3_64_intdigest(os.pread(fd, length, at)) == digest for at, length, digest in parts)
                    if os.fstat(fd).st_size != self._sizes[name] or not all(intact):
                        raise SojournError(f"The image {name} has been damaged since it was written.")
            except FileNotFoundError:
                if not missing_ok:
                    raise SojournError(f"The image {name} has gone since it was written.") from None
