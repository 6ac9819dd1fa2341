"""The migrator's request handlers and background loops."""
