"""Reads the input of `sojourn map`, and builds the command line for each item."""

import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import webencodings

from sojourn.errors import ErrorKind, SojournError

MAX_ITEM_BYTES = (128 << 10) - 1  # the longest argument that Linux takes
_SHELLS = {"sh", "bash", "dash", "ash", "zsh", "ksh", "mksh", "csh", "tcsh", "fish"}
_PATH_PARTS: dict[bytes, Callable[[bytes], bytes]] = {
    b"{.}": lambda item: os.path.splitext(item)[0],
    b"{/}": os.path.basename,
    b"{//}": lambda item: os.path.dirname(item) or b".",
    b"{/.}": lambda item: os.path.splitext(os.path.basename(item))[0],
}


class InputItem(NamedTuple):
    """Holds one line or NUL-separated item of the input, with the reason if it cannot be run."""

    line: int  # the line number, from 1, counting blank lines
    text: bytes
    problem: str | None = None


def read(file: io.BufferedReader, *, nul: bool) -> Iterator[InputItem]:
    for line, text in enumerate(_between_nuls(file) if nul else _lines(file), 1):
        if len(text) > MAX_ITEM_BYTES:
            hint = " If NULs separate the items, use -0." if b"\0" in text else ""
            yield InputItem(line, text, f"It is longer than the 128 KiB that an argument can be.{hint}")
        elif b"\0" in text:
            yield InputItem(line, text, "It has a NUL, which no argument can. If NULs separate the items, use -0.")
        elif text if nul else text.strip():
            yield InputItem(line, text)


def _lines(file: io.BufferedReader) -> Iterator[bytes]:
    """Yield each line as UTF-8. Bytes that are not valid UTF-8 pass through, because file names may contain them."""
    # The stream decoder of webencodings waits for three bytes, so it would hold back a short first line in a pipe.
    _, encoding = webencodings.decode(file.peek(), "utf-8")
    lines = io.TextIOWrapper(file, encoding.name, "surrogateescape" if encoding is webencodings.UTF8 else "replace")
    while line := lines.readline(MAX_ITEM_BYTES + 2):
        # Concatenated files can have a BOM at the start of any line.
        yield line.removeprefix("\ufeff").removesuffix("\n").encode(errors="surrogateescape")
        while line and not line.endswith("\n"):
            line = lines.readline(MAX_ITEM_BYTES) if len(line) >= MAX_ITEM_BYTES else ""


def _between_nuls(file: io.BufferedReader) -> Iterator[bytes]:
    rest = b""
    while data := file.read1(1 << 16):
        *whole, rest = (rest + data).split(b"\0")
        yield from whole
        rest = rest[: MAX_ITEM_BYTES + 1]
    if rest:
        yield rest


class CommandTemplate:
    """Builds a command line by putting an item in the place of the command's placeholders."""

    def __init__(self, command: Sequence[str], placeholder: str | None) -> None:
        """Parse the command. A custom `placeholder` disables all the standard ones."""
        if placeholder == "":
            raise SojournError("-I needs some text to replace.", ErrorKind.USAGE)
        self._words, self._is_custom = [os.fsencode(word) for word in command], placeholder is not None
        placeholders = [os.fsencode(placeholder)] if placeholder else [b"{}", b"{#}", *_PATH_PARTS]
        self._pattern = re.compile(b"|".join(map(re.escape, placeholders)))
        if not any(map(self._pattern.search, self._words)):
            self._words.append(placeholders[0])
        self._check(placeholders[0].decode(errors="replace"))

    def fill(self, item: InputItem) -> bytes:
        """Return the command line for an item, with NULs between its words."""

        def replacement(match: re.Match[bytes]) -> bytes:
            if self._is_custom or match[0] == b"{}":
                return item.text
            return b"%d" % item.line if match[0] == b"{#}" else _PATH_PARTS[match[0]](item.text)

        return b"\0".join(self._pattern.sub(replacement, word) for word in self._words)

    def _check(self, shown: str) -> None:
        """Refuse a command that is given as one string, or that has a placeholder inside a shell's script."""
        safe = f"""sh -c '… "$1" …' sh {shown}"""
        if b" " in self._words[0] and not os.path.exists(self._words[0]) and b"/" not in self._words[0].split(b" ")[0]:
            problem = "No shell splits the command into words."
            raise SojournError(f"{problem} Give it as separate arguments, or as {safe}.", ErrorKind.USAGE)
        for index, word in enumerate(self._words):
            is_shell = os.fsdecode(os.path.basename(word)) in _SHELLS
            if is_shell and set(self._pattern.findall(_shell_script(self._words[index + 1 :]))) - {b"{#}"}:
                problem = f"{shown} is inside a shell script, so the shell would run whatever a line holds."
                raise SojournError(f"{problem} Pass it as an argument: {safe}.", ErrorKind.USAGE)


def _shell_script(arguments: list[bytes]) -> bytes:
    """Return the `-c` script of a shell that has these arguments, or b"" if it has none."""
    has_script = is_value = False
    for argument in arguments:
        if not is_value and not argument.startswith((b"-", b"+")):
            return argument if has_script else b""
        is_short = not is_value and not argument.startswith(b"--")
        has_script |= (is_short and b"c" in argument) or argument == b"--command"
        is_value = is_short and argument.endswith((b"o", b"O"))
    return b""
