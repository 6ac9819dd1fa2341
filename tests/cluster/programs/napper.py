"""Waits with a time limit, then without one, and then with one again. SIGUSR1 ends each wait, and nothing else may."""

import ctypes
import signal
import sys

libc, signals = ctypes.CDLL(None), []
signal.signal(signal.SIGUSR1, lambda number, _: signals.append(number))
WAITS = {"first nap": lambda: libc.poll(None, 0, 3_600_000), "awake": libc.pause}
WAITS["second nap"] = WAITS["first nap"]

for name, wait in WAITS.items():
    print(name, flush=True)
    wait()
    if not signals:
        sys.exit(f"The wait called {name!r} was cut short.")
    signals.clear()
