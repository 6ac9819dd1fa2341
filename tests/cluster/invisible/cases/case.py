"""What every Python case uses. A case checks its state with `expect`."""

import ctypes
import os
import sys
import time

libc = ctypes.CDLL(None, use_errno=True)
_FOLDER = os.getcwd()


def disturbed():
    """Returns once the test has moved, checkpointed or rolled back the task."""
    os.close(os.open(f"{_FOLDER}/ready", os.O_CREAT, 0o644))
    while not os.path.exists(f"{_FOLDER}/go"):
        time.sleep(0.1)


def expect(got, wanted):
    if got != wanted:
        print(f"line {sys._getframe(1).f_lineno}: got {got!r}, not {wanted!r}", flush=True)
        os._exit(1)


def checked(result):
    """Takes the result of a call of libc."""
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
