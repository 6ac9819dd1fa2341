"""Takes out what waits in a pseudo-terminal, and puts it back as it was. The descriptors must not block.

Each direction has two stages: a queue of bytes as they were written, and the line discipline's buffer of 4 KiB.
"""

import errno
import fcntl
import os
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_INPUT, _OUTPUT, LOCAL, KEYS = 0, 1, 3, 6
_QUOTE, _END = b"\x16", b"\x04"
_ROOM_BYTES = 4095  # in the line discipline
_SMALL_BYTES, _LARGE_BYTES = 256, 1792  # the least and the greatest size of a block of the queue


@contextmanager
def _modes(slave: int) -> Iterator[list[Any]]:
    """Yield the terminal's modes for changing, and set the present ones again afterwards."""
    before = fcntl.ioctl(slave, termios.TCGETS, bytes(64))
    try:
        yield termios.tcgetattr(slave)
    finally:
        fcntl.ioctl(slave, termios.TCSETS, before)


def _read_all(fd: int, *, until_empty: bool = True) -> list[bytes]:
    """In canonical mode each part is a line, and an empty part is a typed end of file."""
    parts = []
    with suppress(BlockingIOError):
        while (part := os.read(fd, 4096)) or not until_empty:
            parts.append(part)
    return parts


def take_input(slave: int) -> tuple[tuple[bytes, ...], bytes]:
    """Return the whole lines, and what no line end has followed."""
    with _modes(slave) as quiet:
        quiet[LOCAL] &= ~(termios.ECHO | termios.ECHONL)
        termios.tcsetattr(slave, termios.TCSANOW, quiet)
        lines = _read_all(slave, until_empty=False) if quiet[LOCAL] & termios.ICANON else []
        quiet[LOCAL] &= ~termios.ICANON
        quiet[KEYS][termios.VMIN] = quiet[KEYS][termios.VTIME] = 0
        termios.tcsetattr(slave, termios.TCSANOW, quiet)
        return tuple(lines), b"".join(_read_all(slave))


def put_input(slave: int, lines: tuple[bytes, ...], rest: bytes) -> bytes:
    """No key is echoed or acted on a second time, and a half-typed line can still be edited.

    Return the excess, which came out of the queue and must be written to the master.
    """
    room, excess = _ROOM_BYTES, b""
    if not lines and not rest:
        return excess
    with _modes(slave) as plain:
        by_lines = plain[LOCAL] & termios.ICANON
        plain[_INPUT], plain[LOCAL] = 0, by_lines | termios.IEXTEN
        if by_lines:
            plain[KEYS][termios.VLNEXT], plain[KEYS][termios.VEOF] = _QUOTE, _END
        termios.tcsetattr(slave, termios.TCSANOW, plain)
        ends = [(line[:-1], b"\n") if line.endswith(b"\n") else (line, _END) for line in lines]
        for text, end in (*ends, (rest, b"")):
            fits = text[: max(room, 0)]
            keys = b"".join(_QUOTE * bool(by_lines) + bytes([key]) for key in fits)
            room -= len(text) + 1
            for key in keys + end * (room >= 0):
                fcntl.ioctl(slave, termios.TIOCSTI, bytes([key]))  # unlike a write, it is done when it returns
            excess += text[len(fits) :] + end * (room < 0)
    return excess


def press(slave: int, index: int) -> None:
    """Type one of the terminal's special keys, such as VSTOP."""
    fcntl.ioctl(slave, termios.TIOCSTI, termios.tcgetattr(slave)[KEYS][index])


def take_output(master: int) -> bytes:
    return b"".join(_read_all(master))


def put_output(slave: int, output: bytes) -> None:
    """The output has been processed once, and a second time would turn each "\\r\\n" into "\\r\\r\\n"."""
    if not output:
        return
    with _modes(slave) as plain:
        plain[_OUTPUT] &= ~termios.OPOST
        termios.tcsetattr(slave, termios.TCSANOW, plain)
        queue(slave, output)


def make_room(master: int, slave: int, size: int) -> None:
    """Prepare an empty terminal to take `size` bytes in one direction, however they had been packed into its queue.

    The kernel keeps the small blocks of a queue that was full, and hands them out again beyond the queue's limit.
    """
    if size <= _ROOM_BYTES:
        return
    with _modes(slave) as plain:
        plain[_OUTPUT] = plain[LOCAL] = 0
        termios.tcsetattr(slave, termios.TCSANOW, plain)
        for writer, reader in ((master, slave), (slave, master)):
            with suppress(BlockingIOError):
                while True:
                    os.write(writer, bytes(_SMALL_BYTES))
            termios.tcflush(reader, termios.TCIFLUSH)


def queue(fd: int, data: bytes) -> None:
    """Write to either end. What the queue holds depends on the sizes of the writes, and these make it the most."""
    for size in (_LARGE_BYTES, _SMALL_BYTES):
        with suppress(BlockingIOError):
            while data:
                data = data[os.write(fd, data[:size]) :]
    if data:
        raise OSError(errno.ENOBUFS, f"a terminal has no room for {len(data):,} bytes that it held")
