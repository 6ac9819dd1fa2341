"""The base class of all stored and sent records, and the types of the identifiers in them."""

from typing import Annotated

from msgspec import Meta, Struct

HOST_PATTERN = r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,62}\Z"
HostName = Annotated[str, Meta(pattern=HOST_PATTERN)]
KEY_PATTERN = r"\A[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}\Z"
PublicKey = Annotated[str, Meta(pattern=KEY_PATTERN)]
Address = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9.:_-]+\Z")]
# These two become parts of file names, so nothing else may pass the edge.
TaskId = Annotated[str, Meta(pattern=r"\A[a-z][a-z0-9]{1,15}\.[0-9]{1,6}\Z")]
MoveId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{12}\Z")]
SEGMENT_BASE, SEGMENTS = 0xD00000, (1 << 20) - 2  # VXLAN numbers; two more after them are for `doctor`
Segment = Annotated[int, Meta(ge=0, lt=SEGMENT_BASE + SEGMENTS)]


class Record(Struct, frozen=True):
    pass


class User(Record, frozen=True):
    """Who a caller is, as the kernel told the migrator on their host."""

    uid: int
    gid: int
    groups: tuple[int, ...]
    name: str

    def may_control(self, owner_uid: int) -> bool:
        return self.uid in (0, owner_uid)
