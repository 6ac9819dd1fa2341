"""Goes in and out of a wait that a keeper of the first release would cut short, until the file fidget.stop exists."""

import ctypes
import os
import select
import sys

libc = ctypes.CDLL(None)
while not os.path.exists("fidget.stop"):
    select.select([], [], [], 0.006)  # the kernel keeps this one's deadline where CRIU finds it
    if libc.poll(None, 0, 4) != 0:
        sys.exit("A wait was cut short.")
