"""The requests that commands and daemons send, grouped by sender. docs/contributing.md says how to change one."""
