"""The record that describes the image of a task's own folders."""

from typing import Annotated

from msgspec import Meta

from sojourn.model.record import Record


class OwnImage(Record, frozen=True):
    """Describes the image that a new pod is to have. It is part of `Offer`, a checkpoint and `KeeperConfig`."""

    size_bytes: Annotated[int, Meta(gt=0, lt=1 << 44)]
    arrives: bool = False  # The content comes in the page stream. Otherwise the folders start empty.
    minor: Annotated[int, Meta(ge=0, lt=1 << 20)] = 0  # The minor device number that the task has seen so far, or 0.
    used_bytes: int = 0
    needs_minor: bool = False  # A process is walking the folders, and would fail under another device number.
