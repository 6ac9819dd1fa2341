"""Stores the migrator's journal and each task's output on disk."""
