"""The table of this host's tasks, and their pods."""
