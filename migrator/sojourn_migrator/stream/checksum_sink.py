"""Records the checksums of CRIU's images as they arrive."""

import os

from sojourn_migrator.messages.keeper import IMAGES
from sojourn_migrator.stream.pieces import Data, LazyData, Node, Pages, Piece
from sojourn_migrator.stream.unpacker import Unpacker


class ChecksumSink:
    """Passes chunks on to an unpacker, and records the checksums of the images in them."""

    def __init__(self, unpacker: Unpacker) -> None:
        self._unpacker, self._checksums = unpacker, unpacker.pages.checksums
        self._image: str | None = None  # The name of the image that the next Data pieces belong to, if any.

    def take(self, pieces: tuple[Piece, ...], payload: memoryview) -> None:
        at = 0
        for piece in pieces:
            if isinstance(piece, Node):
                name = os.fsdecode(piece.place[0]) if piece.area == IMAGES and len(piece.place) == 1 else ""
                self._image = name if name.endswith(".img") else None
                if self._image:
                    self._checksums.begin(self._image, piece.size)
            elif isinstance(piece, Data) and self._image:
                self._checksums.record_part(self._image, piece.offset, payload[at : at + piece.length])
            at += piece.length if isinstance(piece, Data | Pages | LazyData) else 0
        self._unpacker.take(pieces, payload)

    def finish(self) -> None:
        self._unpacker.finish()

    def close(self) -> None:
        self._unpacker.close()
