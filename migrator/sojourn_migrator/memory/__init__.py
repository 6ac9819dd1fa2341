"""Finds a task's private memory, tracks changes to it, and supports lazy pages. See docs/moving.md."""
