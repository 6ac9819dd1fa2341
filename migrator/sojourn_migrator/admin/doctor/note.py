"""The way in which a check reports a limitation that is not a failure."""


class Note(Exception):
    """A check raises this when it cannot run, or finds something that limits Sojourn without stopping it."""
