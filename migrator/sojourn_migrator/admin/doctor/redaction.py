"""Reduces a message or a log line to the words that Sojourn itself wrote.

Messages quote commands, paths, names, values from the configuration and the errors of other programs. No list of what
secrets look like could find them all, so this is an allow-list: the phrases in Sojourn's own source, and the ids, host
names and figures that directly follow such a phrase. All else becomes `OMITTED`. A figure may be part of a secret
if it follows an exception's name or another figure, so those are left out too.
"""

import ast
import builtins
import errno
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

from sojourn.config import paths
from sojourn.errors import ErrorKind
from sojourn.membership.members import Role
from sojourn.model.hosts import HostState
from sojourn.model.reasons import ReasonCode
from sojourn.model.tasks import TaskState

OMITTED = "[…]"
_PACKAGES = ("sojourn", "sojourn_migrator", "sojourn_monitor")
_TOKEN = re.compile(r"\s*([\w/]+(?:[.+-][\w/]+)*|\S)")
_PLACEHOLDER = re.compile(r"%[.\d]*[sdfgr]")
_TASK_ID = re.compile(r"[a-z][0-9][a-z0-9]{2,3}\.[0-9]{1,6}")
_FIGURE = re.compile(r"[0-9]{1,5}(\.[0-9]{1,3}){0,2}")
_LOG_PREFIX = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} (INFO|WARNING|ERROR|CRITICAL) ")
_FRAME = re.compile(r'  File ".*?/(sojourn\w*/[\w/]+\.py)", line (\d{1,5}), in \S+')
_UNITS = ("ms", "s", "min", "h", "d", "B", "KiB", "MiB", "GiB", "TiB")


class Redactor:
    """Holds the allow-list, which takes about a second to read from the source."""

    def __init__(self, hosts: Iterable[str]) -> None:
        self._values = {*hosts, *Role, *HostState, *TaskState, *ReasonCode, *ErrorKind, *_UNITS}
        self._values |= {str(path) for path in vars(paths).values() if isinstance(path, Path)}
        self._modules: set[str] = set()
        texts = [*map(os.strerror, errno.errorcode), *(name for name in vars(builtins) if name.endswith("Error"))]
        texts.append("Traceback (most recent call last):")
        for package in _PACKAGES:
            folder = Path(getattr(find_spec(package), "origin", "")).parent
            for file in folder.rglob("*.py"):
                self._modules.add(str(file.relative_to(folder.parent)))
                texts.extend(_messages(ast.parse(file.read_bytes())))
        self._phrases: dict[str, set[tuple[str, ...]]] = defaultdict(set)  # Each phrase's tokens, by the first one.
        for text in texts:
            if any(map(str.isalpha, text)):
                tokens = tuple(_TOKEN.findall(text))
                self._phrases[tokens[0]].add(tokens)

    def log_line(self, line: str) -> str:
        """Redact a line of a daemon's log, but keep its time and level, and a traceback's places in Sojourn."""
        if (frame := _FRAME.fullmatch(line)) and frame[1] in self._modules:
            return f"  File {frame[1]}, line {frame[2]}"
        prefix = found[0] if (found := _LOG_PREFIX.match(line)) else ""
        return prefix + self.message(line.removeprefix(prefix))

    def message(self, text: str) -> str:
        matches = list(_TOKEN.finditer(text))
        tokens, result, position = tuple(match[1] for match in matches), "", 0
        is_omitting = follows_exception = follows_figure = False
        while position < len(tokens):
            token, rest = tokens[position], tokens[position:]
            length = max((len(one) for one in self._phrases.get(token, ()) if rest[: len(one)] == one), default=0)
            is_figure, is_mark = bool(_FIGURE.fullmatch(token)), token in ".,:;()%"
            is_value = token in self._values or is_mark or bool(_TASK_ID.fullmatch(token))
            is_value |= is_figure and not (follows_exception or follows_figure)
            if is_omitting:  # A word or two of a user's text may happen to be a phrase too.
                length *= sum(one[0].isalpha() for one in rest[:length]) > 2
            elif is_value:
                length = max(length, 1)
            space = " " if result and matches[position][0] != token else ""
            if length:
                result += space + " ".join(
                    text[matches[position].start() : matches[position + length - 1].end()].split()
                )
            elif not is_omitting:
                result += space + OMITTED
            follows_exception |= token.endswith("Error")
            follows_figure = length <= 1 and (is_figure or (is_mark and follows_figure))
            is_omitting, position = not length, position + max(length, 1)
        return result


def _messages(module: ast.Module) -> Iterator[str]:
    """Yield the fixed parts of a module's messages. Docstrings, and strings of a single word, are not messages."""
    docstrings = set()
    for node in ast.walk(module):  # This yields a node before its children.
        if isinstance(node, ast.Expr):
            docstrings.add(node.value)
        elif isinstance(node, ast.Constant) and isinstance(text := node.value, str) and node not in docstrings:
            yield from _PLACEHOLDER.split(text) if " " in text else ()
