"""Carries the pseudo-terminals that a task has created, and its descriptors of /dev/tty."""

from sojourn_migrator.supplements.terminals.sessions import ControllingTerminals
from sojourn_migrator.supplements.terminals.unread_data import TerminalContents

ALL = (ControllingTerminals(), TerminalContents())
