"""What the stream carries."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

from sojourn.text import MIB
from sojourn_migrator.messages import keeper
from sojourn_migrator.storage import spool

CHUNK_BYTES = MIB
MAX_PIECES = 1024  # in a chunk
MAX_DEPTH = 128
AREAS = (spool.FOLDER, keeper.IMAGES, *keeper.AREAS)  # the only folders of a pod that the stream may write to

Count = Annotated[int, Meta(ge=0)]
Place = Annotated[tuple[bytes, ...], Meta(max_length=MAX_DEPTH)]


class Node(Struct, frozen=True, array_like=True, tag=0):
    """A file of any type, after the folder that holds it. Sending it again replaces it."""

    area: str
    place: Place
    mode: int
    uid: int = 0
    gid: int = 0
    times_ns: tuple[int, int] = (0, 0)
    size: Count = 0
    target: bytes = b""  # of a symbolic link
    device: int = 0
    attributes: tuple[tuple[bytes, bytes], ...] = ()
    keep: bool = False  # the file is there already, and only grows
    stashed_as: bytes = b""  # or it was sent ahead under this name, at the top of its area


class HardLink(Struct, frozen=True, array_like=True, tag=1):
    area: str
    place: Place
    first_area: str
    first_place: Place


class Data(Struct, frozen=True, array_like=True, tag=2):
    """Bytes of the last regular file. What is never sent is a hole."""

    offset: Count
    length: Count


class Pages(Struct, frozen=True, array_like=True, tag=3):
    """Of CRIU's own image."""

    pid: Count  # as the task sees it
    address: Count
    length: Count


class _Memory(Struct, frozen=True, array_like=True):
    """Of a process that is loaded after it has resumed."""

    pid: Count
    address: Count
    length: Count


class Mirrored(_Memory, frozen=True, tag=4):
    """Its bytes replace any that came before."""


class Cleared(_Memory, frozen=True, tag=5):
    """It is zeros now, or gone."""


class Huge(_Memory, frozen=True, tag=6):
    """It was in huge pages."""


class Audited(_Memory, frozen=True, tag=7):
    digest: int


class Expected(_Memory, frozen=True, tag=9):
    """It will come in the freeze, when getting fresh pages from the kernel would cost more than filling them."""


class Dropped(Struct, frozen=True, array_like=True, tag=8):
    """A file that was sent ahead, and is gone."""

    area: str
    place: Place


Piece = Node | HardLink | Data | Pages | Mirrored | Cleared | Huge | Audited | Expected | Dropped
Packed = tuple[tuple[Piece, ...], memoryview]
Chunks = Iterator[Packed]  # each is good until the next is asked for


class Header(Struct, frozen=True):
    """Comes before a chunk's bytes. With no pieces, it asks to be told that all so far is stored."""

    pieces: tuple[Piece, ...]
    last: bool = False
    compressed: bool = False
    trial: bool = False  # its bytes only time the link
