"""The configuration file: its keys, its syntax, and reloading it."""
