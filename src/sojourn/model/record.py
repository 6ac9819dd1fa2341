"""The base class of all stored and sent records, and the types of the identifiers in them."""

from typing import Annotated

from msgspec import Meta, Struct

HOST_PATTERN = r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,62}\Z"
HostName = Annotated[str, Meta(pattern=HOST_PATTERN)]
KEY_PATTERN = r"\A[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}\Z"
PublicKey = Annotated[str, Meta(pattern=KEY_PATTERN)]
Address = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9.:_-]+\Z")]
# Task and move ids become parts of file names, so decoding a message rejects anything but these patterns.
TaskId = Annotated[str, Meta(pattern=r"\A[a-z][a-z0-9]{1,15}\.[0-9]{1,6}\Z")]
MoveId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{12}\Z")]
# The segments' VXLAN numbers. The two numbers that follow them are reserved for `sojourn doctor`.
SEGMENT_BASE, SEGMENTS = 0xD00000, (1 << 20) - 2
Segment = Annotated[int, Meta(ge=0, lt=SEGMENT_BASE + SEGMENTS)]


class Record(Struct, frozen=True):
    """The base class of the immutable, typed records that are stored, sent or passed between modules."""


class User(Record, frozen=True):
    """A caller's identity, which the migrator on the caller's host learns from the kernel and vouches for to peers."""

    uid: int
    gid: int
    groups: tuple[int, ...]
    name: str
    # For a task's user: the host where the job was typed, from which the other hosts take the task to come. The
    # balancer sets this, and version 0.1.0 leaves it empty.
    submit_host: str = ""

    def may_control(self, owner_uid: int) -> bool:
        return self.uid in (0, owner_uid)
