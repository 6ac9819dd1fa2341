"""The migrator runs a host's tasks and moves them to other hosts. It runs as root.

This package has the pods and their network, the code that drives CRIU, the pre-flight checks, the page stream and the
journal.
"""
