"""Runs long jobs on workstations whose owners come and go. docs/policy.md has the model and its sources."""
