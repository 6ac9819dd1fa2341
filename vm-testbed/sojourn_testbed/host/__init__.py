"""Builds a host: its namespaces, its disk, its keys and its network link."""
