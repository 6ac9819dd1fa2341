"""Carries the pseudo-terminals that a task has created, and its descriptors of /dev/tty."""

from sojourn_migrator.supplements.terminals.contents import TerminalContents
from sojourn_migrator.supplements.terminals.sessions import ControllingTerminals

ALL = (ControllingTerminals(), TerminalContents())
