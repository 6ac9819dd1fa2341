"""Finds out whether the kernel has killed any of an ended task's processes for lack of memory."""

from sojourn.model.reasons import Reason, ReasonCode
from sojourn.system.cgroups import Cgroup
from sojourn.text import format_size

_NEAR_LIMIT = 0.95  # The kernel kills when a charge fails, so the peak can be a little below the limit.


def memory_kills(cgroup: Cgroup, limit_bytes: int | None, exit_code: int, *, is_cancelled: bool) -> tuple[Reason, ...]:
    if not (count := cgroup.memory_kills()):
        return ()
    is_fatal = exit_code == 128 + 9 and not is_cancelled  # A cancel ends a task with the same status.
    victim = "It was" if is_fatal else f"{count} of its processes {'was' if count == 1 else 'were'}"
    peak_bytes = cgroup.memory_peak_bytes()
    peak = f" Its peak was {format_size(peak_bytes)}." if peak_bytes else ""
    if limit_bytes and (peak_bytes or limit_bytes) >= _NEAR_LIMIT * limit_bytes:
        problem = f"{victim} killed for passing its --memory of {format_size(limit_bytes)}.{peak} Give it more."
    else:
        problem = f"{victim} killed because its host ran out of memory.{peak} Reserve memory for it with --memory."
    return (Reason(ReasonCode.OUT_OF_MEMORY, problem),)
