"""Reads a trace file. Its compression and its format are detected from its content, and not from its name."""

import csv
import io
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path

import webencodings
from xopen import xopen

from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.simulator import csv_trace, swf
from sojourn.simulator.rows import BadLine, TraceBuilder
from sojourn.simulator.workload import Trace

MAX_LINES, MAX_LINE_LENGTH, MAX_CHARACTERS = 2_000_000, 65_536, 256_000_000
_PREAMBLE_LINES = 1000
_FORMATS = "Give the Standard Workload Format, or CSV under a header like submit,cpu_seconds,host"


class _LineCounter:
    def __init__(self, text: Iterator[str]) -> None:
        self._text, self.number = text, 0

    def lines(self) -> Iterator[str]:
        characters = 0
        for line in self._text:
            self.number, characters = self.number + 1, characters + len(line)
            if "\0" in line:
                raise BadLine(f"it is not text. {_FORMATS}, plain or as gz, bz2 or xz")
            if len(line) > MAX_LINE_LENGTH:
                raise BadLine(f"it is longer than {MAX_LINE_LENGTH:,} characters")
            if self.number > MAX_LINES or characters > MAX_CHARACTERS:
                raise BadLine(f"a trace may have {MAX_LINES:,} lines and {MAX_CHARACTERS:,} characters. Use --first")
            yield line.removeprefix("\ufeff").rstrip("\x1a")


def read(path: Path, first: int | None = None) -> Trace:
    """Read a trace. With `first`, read only that many jobs from the top of the file."""
    rows = TraceBuilder(first)
    with closing(_text_lines(path)) as text:
        counter = _LineCounter(text)
        try:
            is_recognised = _parse(counter.lines(), rows)
        except (BadLine, csv.Error) as error:
            raise SojournError(f"{path}, line {counter.number}: {error}.", ErrorKind.USAGE) from None
    if not is_recognised:
        raise SojournError(f"{path} has neither a job nor a header near its top. {_FORMATS}.", ErrorKind.USAGE)
    if not (trace := rows.trace()).jobs:
        raise SojournError(f"{path} has no job with a submit time and a length above 0.", ErrorKind.USAGE)
    return trace


def _text_lines(path: Path) -> Generator[str, None, None]:
    try:
        # xopen trusts a file's extension over its content, so it gets the file without the name.
        with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as file:
            data = xopen(file, "rb", threads=0)
            _, encoding = webencodings.decode(data.peek(2), "utf-8")  # type: ignore[attr-defined]
            text = io.TextIOWrapper(data, encoding.name, "backslashreplace")
            yield from iter(lambda: text.readline(MAX_LINE_LENGTH + 1), "")
    except Exception as error:  # Each decompressor that xopen may choose has its own class of error.
        cause = error.strerror if isinstance(error, OSError) and error.strerror else explain(error)
        raise SojournError(f"{path} cannot be read: {cause}.", ErrorKind.USAGE) from None


def _parse(lines: Iterator[str], rows: TraceBuilder) -> bool:
    """Detect the format and read the jobs into `rows`. Return False if the format is not recognised."""
    preamble = []
    for line in islice(lines, _PREAMBLE_LINES):
        preamble.append(line)
        if header := csv_trace.parse_header(line):
            csv_trace.read(header, lines, rows)
            return True
        if not line.lstrip().startswith((";", "#")) and swf.is_job(line):
            swf.read(chain(preamble, lines), rows)
            return True
    return False
