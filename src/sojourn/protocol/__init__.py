"""The move protocol, as two pure state machines: a state and an event go in, the next state and instructions come out.

Only one host at a time has the right to run a task, and `source` and `destination` decide which host that is. The
migrator carries out their instructions in order, and finishes each `JOURNAL` before it starts the next instruction.
After a crash, it gives the event `Restarted` to the state that was last journalled.
"""

from enum import StrEnum


class Verdict(StrEnum):
    """The destination's answer to *go*."""

    RUNNING = "running"  # The destination took the task over for good, even if it has since ended or moved on.
    NEVER_RAN = "never-ran"  # The destination has journalled that its copy never ran and never will.
    UNDECIDED = "undecided"
