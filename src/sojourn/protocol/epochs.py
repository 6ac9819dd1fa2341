"""A task's epoch rises whenever the task changes hands, and the copy with the higher epoch wins.

When the balancer gives a copy up, it raises the epoch to the next multiple of `STRIDE`. The old copy may have moved on
unseen, and each move raises its epoch a little. The stride leaves all such copies behind.
"""

STRIDE = 1_000_000


def next_stride(epoch: int) -> int:
    return (epoch // STRIDE + 1) * STRIDE


def is_fenced(epoch: int, current: int) -> bool:
    """Return whether the balancer has given up the copy with this epoch, now that the task's epoch is `current`."""
    return epoch // STRIDE < current // STRIDE
