"""Takes the unread input and output out of a pseudo-terminal, and puts them back unchanged.

The descriptors must be non-blocking. Each direction has two stages: a queue of bytes as they were written, and the line
discipline's buffer of 4 KiB.
"""

import errno
import fcntl
import os
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_INPUT, _OUTPUT, LOCAL_MODES, CONTROL_CHARACTERS = 0, 1, 3, 6  # Indexes into the list that termios.tcgetattr returns.
_QUOTE, _EOF = b"\x16", b"\x04"
_BUFFER_BYTES = 4095  # The capacity of the line discipline's buffer.
_SMALL_BYTES, _LARGE_BYTES = 256, 1792  # The smallest and the largest size of a block of the queue.


@contextmanager
def _modes(slave: int) -> Iterator[list[Any]]:
    """Yield the terminal's modes for the caller to change, and restore the original modes afterwards."""
    before = fcntl.ioctl(slave, termios.TCGETS, bytes(64))
    try:
        yield termios.tcgetattr(slave)
    finally:
        fcntl.ioctl(slave, termios.TCSETS, before)


def _read_all(fd: int, *, until_empty: bool = True) -> list[bytes]:
    """Return the result of each read. In canonical mode each is a line, and an empty one is a typed end of file."""
    parts = []
    with suppress(BlockingIOError):
        while (part := os.read(fd, 4096)) or not until_empty:
            parts.append(part)
    return parts


def take_input(slave: int) -> tuple[tuple[bytes, ...], bytes]:
    """Remove the unread input. Return its complete lines, and the rest that no line end has followed."""
    with _modes(slave) as modes:
        modes[LOCAL_MODES] &= ~(termios.ECHO | termios.ECHONL)
        termios.tcsetattr(slave, termios.TCSANOW, modes)
        lines = _read_all(slave, until_empty=False) if modes[LOCAL_MODES] & termios.ICANON else []
        modes[LOCAL_MODES] &= ~termios.ICANON
        modes[CONTROL_CHARACTERS][termios.VMIN] = modes[CONTROL_CHARACTERS][termios.VTIME] = 0
        termios.tcsetattr(slave, termios.TCSANOW, modes)
        return tuple(lines), b"".join(_read_all(slave))


def put_input(slave: int, lines: tuple[bytes, ...], rest: bytes) -> bytes:
    """Put input back, so that no key is echoed or acted on again and a half-typed line can still be edited.

    Return the input that does not fit in the line discipline. It came from the queue, and the caller must write it to
    the master.
    """
    room, excess = _BUFFER_BYTES, b""
    if not lines and not rest:
        return excess
    with _modes(slave) as modes:
        is_canonical = modes[LOCAL_MODES] & termios.ICANON
        modes[_INPUT], modes[LOCAL_MODES] = 0, is_canonical | termios.IEXTEN
        if is_canonical:
            modes[CONTROL_CHARACTERS][termios.VLNEXT], modes[CONTROL_CHARACTERS][termios.VEOF] = _QUOTE, _EOF
        termios.tcsetattr(slave, termios.TCSANOW, modes)
        ends = [(line[:-1], b"\n") if line.endswith(b"\n") else (line, _EOF) for line in lines]
        for text, end in (*ends, (rest, b"")):
            fits = text[: max(room, 0)]
            keys = b"".join(_QUOTE * bool(is_canonical) + bytes([key]) for key in fits)
            room -= len(text) + 1
            for key in keys + end * (room >= 0):
                fcntl.ioctl(slave, termios.TIOCSTI, bytes([key]))  # Unlike a write, TIOCSTI is synchronous.
            excess += text[len(fits) :] + end * (room < 0)
    return excess


def press_key(slave: int, index: int) -> None:
    """Type one of the terminal's special keys, such as VSTOP."""
    fcntl.ioctl(slave, termios.TIOCSTI, termios.tcgetattr(slave)[CONTROL_CHARACTERS][index])


def take_output(master: int) -> bytes:
    return b"".join(_read_all(master))


def put_output(slave: int, output: bytes) -> None:
    """Put output back with output processing off, which would turn each "\\r\\n" into "\\r\\r\\n"."""
    if not output:
        return
    with _modes(slave) as modes:
        modes[_OUTPUT] &= ~termios.OPOST
        termios.tcsetattr(slave, termios.TCSANOW, modes)
        write_queued(slave, output)


def make_room(master: int, slave: int, size: int) -> None:
    """Prepare an empty terminal to take `size` bytes in one direction, however tightly its queue had held them.

    This fills the queues and flushes them. The kernel keeps the small blocks of a queue that was full, and hands them
    out again beyond the queue's limit.
    """
    if size <= _BUFFER_BYTES:
        return
    with _modes(slave) as modes:
        modes[_OUTPUT] = modes[LOCAL_MODES] = 0
        termios.tcsetattr(slave, termios.TCSANOW, modes)
        for writer, reader in ((master, slave), (slave, master)):
            with suppress(BlockingIOError):
                while True:
                    os.write(writer, bytes(_SMALL_BYTES))
            termios.tcflush(reader, termios.TCIFLUSH)


def write_queued(fd: int, data: bytes) -> None:
    """Write data to either end. A queue's capacity depends on the sizes of the writes, and these maximise it."""
    for size in (_LARGE_BYTES, _SMALL_BYTES):
        with suppress(BlockingIOError):
            while data:
                data = data[os.write(fd, data[:size]) :]
    if data:
        raise OSError(errno.ENOBUFS, f"a terminal has no room for {len(data):,} bytes that it held")
