"""The submitter's working folder."""

import os

from sojourn.errors import SojournError, explain


def folder() -> bytes:
    try:
        return os.getcwdb()
    except OSError as error:
        raise SojournError(f"The working folder cannot be used: {explain(error)}. Change to another.") from None
