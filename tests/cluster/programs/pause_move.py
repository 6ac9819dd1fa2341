"""pause_move.py SOCKET SIGN: keeps the first move that comes to a failpoint there, until it is killed."""

import signal
import socket
import sys
from pathlib import Path

failpoint, sign = map(Path, sys.argv[1:])
failpoint.parent.mkdir(0o700, exist_ok=True)
with socket.create_server(str(failpoint), family=socket.AF_UNIX) as listener:
    sign.with_suffix(".set").touch()
    caught = listener.accept()
failpoint.unlink()
sign.with_suffix(".sprung").touch()
signal.pause()
