"""Checkpoints. Saving one is like a move to a file, and restoring one is a move that has that file as its source."""
