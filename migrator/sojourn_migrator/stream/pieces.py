"""Defines the pieces that describe the content of the page stream's chunks. Checkpoints store them too."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct, field

from sojourn.text import MIB
from sojourn_migrator.messages import keeper
from sojourn_migrator.storage import spool

CHUNK_BYTES = MIB
MAX_PIECES = 1024  # The limit for one chunk.
MAX_DEPTH = 128
# In a piece of memory, this plus the number of a shared memory object stands for that object in place of a PID.
SHARED_OBJECT = 1 << 32
# An area is a top-level folder of a pod. The stream may write only to these.
AREAS = (spool.FOLDER, keeper.IMAGES, keeper.OWN_IMAGE_AREA, *keeper.AREAS)

Count = Annotated[int, Meta(ge=0)]
Place = Annotated[tuple[bytes, ...], Meta(max_length=MAX_DEPTH)]  # The components of a path below an area.


class Node(Struct, frozen=True, array_like=True, tag=0):
    """Creates a file of any type, or replaces one that was sent before. Its folder must have been sent first."""

    area: str
    place: Place
    mode: int
    uid: int = 0
    gid: int = 0
    times_ns: tuple[int, int] = (0, 0)
    size: Count = 0
    target: bytes = b""  # The target of a symbolic link.
    device: int = 0
    attributes: tuple[tuple[bytes, bytes], ...] = ()
    keep: bool = False  # The destination already has the file, and keeps its content.
    # The temporary name of the file's pre-copied content, at the top of its area. Only version 0.1.0 sends one.
    precopied_as: bytes = field(default=b"", name="stashed_as")


class HardLink(Struct, frozen=True, array_like=True, tag=1):
    """Gives another name to a file that was sent before."""

    area: str
    place: Place
    first_area: str
    first_place: Place


class Data(Struct, frozen=True, array_like=True, tag=2):
    """Carries bytes of the regular file that the last `Node` created. Whatever is never sent is a hole."""

    offset: Count
    length: Count
    hole_bytes: Count = 0  # This many bytes from the offset on become a hole. Only an image is ever sent so.


class Pages(Struct, frozen=True, array_like=True, tag=3):
    """Carries memory that belongs in CRIU's own pages file."""

    pid: Count  # The PID that the task sees.
    address: Count
    length: Count


class _Memory(Struct, frozen=True, array_like=True):
    """A range of memory that is loaded as lazy pages, after its process has resumed."""

    pid: Count
    address: Count
    length: Count


class LazyData(_Memory, frozen=True, tag=4):
    """Carries memory for the page store, which replaces whatever was sent for those addresses before."""


class Cleared(_Memory, frozen=True, tag=5):
    """Says that a range of memory is now zeros, or no longer exists."""


class HugeRange(_Memory, frozen=True, tag=6):
    """Says that a range of memory was in huge pages."""


class Digest(_Memory, frozen=True, tag=7):
    """Gives the digest of a range of memory, which the destination compares with its page store."""

    digest: int


class Reservation(_Memory, frozen=True, tag=9):
    """Has the destination allocate memory for a range that will be sent during the freeze.

    Getting fresh pages from the kernel costs more than filling them.
    """


class Deletion(Struct, frozen=True, array_like=True, tag=8):
    """Deletes the copy of a pre-copied file that no longer exists on the source. Only version 0.1.0 sends this."""

    area: str
    place: Place


Piece = Node | HardLink | Data | Pages | LazyData | Cleared | HugeRange | Digest | Reservation | Deletion
Chunk = tuple[tuple[Piece, ...], memoryview]
Chunks = Iterator[Chunk]  # A chunk is valid only until the next one is requested.


class ChunkHeader(Struct, frozen=True):
    """Precedes a chunk's payload. A header with no pieces requests confirmation that everything so far is stored."""

    pieces: tuple[Piece, ...]
    last: bool = False
    compressed: bool = False
    # The payload only measures the link's speed, and is discarded.
    is_speed_test: bool = field(default=False, name="trial")
