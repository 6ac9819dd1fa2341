"""Runs independent pieces of work (packets) on the cluster, and delivers each result once. See docs/packets.md."""

from typing import TYPE_CHECKING

from sojourn.packets.failures import LedgerError, PacketError, PoolError

if TYPE_CHECKING:
    from sojourn.packets.executor import Executor

__all__ = ["Executor", "LedgerError", "PacketError", "PoolError"]


def __getattr__(name: str) -> object:
    """Import `Executor` on first use, so that the workers and commands in this package start faster."""
    if name != "Executor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from sojourn.packets.executor import Executor

    return Executor
