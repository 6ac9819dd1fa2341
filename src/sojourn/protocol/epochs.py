"""A task's epoch rises whenever the task changes hands, and the copy with the higher epoch wins.

When the balancer gives a copy up, it raises the epoch to the next multiple of `STRIDE`. A smaller step would not do:
the old copy may have moved without the balancer's knowledge, and each move also raises its epoch a little.
"""

STRIDE = 1_000_000


def next_stride(epoch: int) -> int:
    return (epoch // STRIDE + 1) * STRIDE


def is_fenced(epoch: int, current: int) -> bool:
    """Return whether the balancer has given up the copy with this epoch, now that the task's epoch is `current`."""
    return epoch // STRIDE < current // STRIDE
