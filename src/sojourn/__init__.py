"""Sojourn: load-balancing process migration for Linux workstation clusters.

The interface is the commands and their JSON. No Python name is public but `__version__` and those that
`sojourn.packets` exports.
"""

__version__ = "0.2.0"
