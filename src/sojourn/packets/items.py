"""The input of `sojourn map` as people and programs write it, and the command line that each item makes."""

import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import webencodings

from sojourn.errors import ErrorKind, SojournError

MAX_ITEM_BYTES = (128 << 10) - 1  # the longest argument that Linux takes
_SHELLS = {"sh", "bash", "dash", "ash", "zsh", "ksh", "mksh", "csh", "tcsh", "fish"}
_PARTS: dict[bytes, Callable[[bytes], bytes]] = {
    b"{.}": lambda item: os.path.splitext(item)[0],
    b"{/}": os.path.basename,
    b"{//}": lambda item: os.path.dirname(item) or b".",
    b"{/.}": lambda item: os.path.splitext(os.path.basename(item))[0],
}


class Item(NamedTuple):
    line: int  # from 1, with blank lines counted
    text: bytes
    problem: str | None = None


def read(file: io.BufferedReader, *, nul: bool) -> Iterator[Item]:
    for line, text in enumerate(_between_nuls(file) if nul else _lines(file), 1):
        if len(text) > MAX_ITEM_BYTES:
            hint = " If NULs separate the items, use -0." if b"\0" in text else ""
            yield Item(line, text, f"It is longer than the 128 KiB that an argument can be.{hint}")
        elif b"\0" in text:
            yield Item(line, text, "It has a NUL, which no argument can. If NULs separate the items, use -0.")
        elif text if nul else text.strip():
            yield Item(line, text)


def _lines(file: io.BufferedReader) -> Iterator[bytes]:
    """What is not UTF-8 passes through as it is, since a file's name need not be."""
    # The library's own stream decoder waits for three bytes, so it would hold back a short first line in a pipe.
    _, encoding = webencodings.decode(file.peek(), "utf-8")
    lines = io.TextIOWrapper(file, encoding.name, "surrogateescape" if encoding is webencodings.UTF8 else "replace")
    while line := lines.readline(MAX_ITEM_BYTES + 2):
        # Files that have been joined have a BOM at the start of any line.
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


class Template:
    def __init__(self, command: Sequence[str], placeholder: str | None) -> None:
        """With a placeholder of the user's own, no other counts."""
        if placeholder == "":
            raise SojournError("-I needs some text to replace.", ErrorKind.USAGE)
        self._words, self._own = [os.fsencode(word) for word in command], placeholder is not None
        marks = [os.fsencode(placeholder)] if placeholder else [b"{}", b"{#}", *_PARTS]
        self._marks = re.compile(b"|".join(map(re.escape, marks)))
        if not any(map(self._marks.search, self._words)):
            self._words.append(marks[0])
        self._check(marks[0].decode(errors="replace"))

    def fill(self, item: Item) -> bytes:
        """The words, with NULs between them."""

        def replacement(match: re.Match[bytes]) -> bytes:
            if self._own or match[0] == b"{}":
                return item.text
            return b"%d" % item.line if match[0] == b"{#}" else _PARTS[match[0]](item.text)

        return b"\0".join(self._marks.sub(replacement, word) for word in self._words)

    def _check(self, mark: str) -> None:
        safe = f"""sh -c '… "$1" …' sh {mark}"""
        if b" " in self._words[0] and not os.path.exists(self._words[0]) and b"/" not in self._words[0].split(b" ")[0]:
            raise SojournError(
                f"No shell splits the command, so give it as separate words, or as {safe}.", ErrorKind.USAGE
            )
        for at, word in enumerate(self._words):
            script = _script(self._words[at + 1 :]) if os.fsdecode(os.path.basename(word)) in _SHELLS else b""
            if any(mark != b"{#}" for mark in self._marks.findall(script)):
                problem = f"{mark} stands in a shell's script, which would run whatever a line holds."
                raise SojournError(f"{problem} Pass it as an argument: {safe}.", ErrorKind.USAGE)


def _script(arguments: list[bytes]) -> bytes:
    """What a shell with these arguments takes as its `-c` script."""
    has_script = is_value = False
    for argument in arguments:
        if not is_value and not argument.startswith((b"-", b"+")):
            return argument if has_script else b""
        is_short = not is_value and not argument.startswith(b"--")
        has_script |= (is_short and b"c" in argument) or argument == b"--command"
        is_value = is_short and argument.endswith((b"o", b"O"))
    return b""
