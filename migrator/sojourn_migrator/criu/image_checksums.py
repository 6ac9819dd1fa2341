"""What should be in a folder of images. It blocks.

CRIU's images have no checksums, and it restores a wrong register or page as readily as a right one.
"""

import os
from pathlib import Path

from xxhash import xxh3_64_intdigest

from sojourn.errors import SojournError
from sojourn.text import MIB


class ImageChecksums:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._parts: dict[str, list[tuple[int, int, int]]] = {}  # by image: offset, length and digest
        self._sizes: dict[str, int] = {}

    @classmethod
    def of(cls, folder: Path) -> "ImageChecksums":
        """As they are now."""
        ledger = cls(folder)
        for path in folder.glob("*.img"):
            with open(path, "rb", buffering=0) as image:
                ledger.begin(path.name, size := os.fstat(image.fileno()).st_size)
                for offset in range(0, size, MIB):
                    ledger.note(path.name, offset, image.read(MIB))
        return ledger

    def begin(self, name: str, size: int) -> None:
        """In the place of any earlier image of that name."""
        self._parts[name], self._sizes[name] = [], size

    def note(self, name: str, offset: int, data: bytes | memoryview) -> None:
        self._parts[name].append((offset, len(data), xxh3_64_intdigest(data)))

    def check(self, *only: str, missing_ok: bool = False) -> None:
        for name in self._parts.keys() & (only or self._parts):
            try:
                with open(self._folder / name, "rb", buffering=0) as image:
                    if os.fstat(fd := image.fileno()).st_size != self._sizes[name] or any(
                        xxh3_64_intdigest(os.pread(fd, length, offset)) != digest
                        for offset, length, digest in self._parts[name]
                    ):
                        raise SojournError(f"The image {name} has been damaged since it was written.")
            except FileNotFoundError:
                if not missing_ok:
                    raise SojournError(f"The image {name} has gone since it was written.") from None
