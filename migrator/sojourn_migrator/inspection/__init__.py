"""Finds out what a task has open and what it relies on, without changing the task."""
