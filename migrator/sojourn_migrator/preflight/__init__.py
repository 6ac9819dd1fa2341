"""The checks that decide, before the freeze, whether a destination can take a task."""
