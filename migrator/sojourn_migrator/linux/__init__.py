"""Thin wrappers around system calls and /proc."""
