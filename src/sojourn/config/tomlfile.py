"""Reads a TOML file that a person typed into a typed struct, with errors that name the file, the key and the fix."""

import re
import tomllib
from collections.abc import Callable, Iterator
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import msgspec
import webencodings
from msgspec import inspect

from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.text import MIB, printable

T = TypeVar("T")
MAX_FILE_BYTES = 4 * MIB
_NEAR = 0.6  # The least similarity at which a key is suggested. This is difflib's own cut-off.
_SHOWN_CHARACTERS = 80
_TYPE_WORDS = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "str": "text in quotes",
    "object": "a [table]",
    "array": "a list",
}


def read_table(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES // MIB} MiB")
        text, _ = webencodings.decode(data, "utf-8", "strict")
        return _parse(re.sub(r"\r\n?", "\n", text))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        problem = f"line {line} is not {error.encoding.upper()}; save the file as UTF-8"
        raise SojournError(f"{path} is not valid TOML: {problem}.", ErrorKind.USAGE) from None
    except OSError as error:
        raise SojournError(f"Cannot read {explain(error)}.", ErrorKind.USAGE) from None
    except RecursionError:
        raise SojournError(f"{path} is not valid TOML: it is nested too deeply.", ErrorKind.USAGE) from None
    except ValueError as error:
        raise SojournError(f"{path} is not valid TOML: {explain(error)}.", ErrorKind.USAGE) from None


def convert(table: dict[str, Any], into: type[T], path: Path, hook: Callable[[type, Any], Any] | None = None) -> T:
    """Check a table against a struct type and convert it. `hook` converts the types that msgspec does not know."""
    schema = inspect.type_info(into)
    for wrong, siblings in _unknown_keys(table, schema, ()):
        if nearest := _nearest(wrong, [*siblings, *_all_keys(schema, ())]):
            hint = f"Did you mean {_dotted(nearest)}?"
        else:
            hint = f"{_dotted(wrong[:-1]) or 'The file'} takes {', '.join(key[-1] for key in siblings)}."
        raise SojournError(f"{path}: there is no key {_dotted(wrong)}. {hint}", ErrorKind.USAGE)
    try:
        return msgspec.convert(table, into, dec_hook=hook)
    except msgspec.ValidationError as error:
        problem, _, location = str(error).partition(" - at `$.")
        problem = re.sub(r"`(\w+(?: \| \w+)*)`", lambda match: _in_words(match[1]), problem)
        location = location.rstrip("`")
        if "[...]" in location and (key := next(_wrong_entries(table, into, (), hook), None)):
            location = _dotted(key) + location.partition("[...]")[2]
        if problem.startswith("Invalid enum value ") and (words := _choices(schema, location)):
            problem = f"{problem.removeprefix('Invalid enum value ')} is not {' or '.join(map(repr, words))}"
        where = f"{location}: " if location else ""
        raise SojournError(f"{path}: {where}{problem[0].lower()}{problem[1:]}.", ErrorKind.USAGE) from None


def check_version(table: dict[str, Any], supported: int, path: Path) -> None:
    """Refuse a file of another version. Call this before `convert`, which would take new keys for misspellings."""
    if (version := table.get("version", supported)) != supported:
        problem = f"version is {version!r}, and this Sojourn reads version {supported}"
        raise SojournError(f"{path}: {problem}.", ErrorKind.USAGE)


def _choices(schema: inspect.Type, location: str) -> list[object]:
    """Return the allowed values of the key at the dotted path `location`."""
    for name in re.sub(r"\[\d+\]", "", location).split("."):
        if isinstance(schema, inspect.StructType):
            schema = next((field.type for field in schema.fields if field.encode_name == name), schema)
        schema = schema.item_type if isinstance(schema, inspect.VarTupleType) else schema
    if isinstance(schema, inspect.EnumType):
        return [member.value for member in schema.cls]
    return list(schema.values) if isinstance(schema, inspect.LiteralType) else []


def _in_words(types: str) -> str:
    return " or ".join(_TYPE_WORDS.get(name, name) for name in types.split(" | ") if name != "null")


def _parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        if not (match := re.search(r"at line (\d+)", str(error))):
            raise
        # The line is quoted with escapes, because the fault is often invisible, like a no-break space from a web page.
        line = text.split("\n")[int(match[1]) - 1]
        raise ValueError(f"{error}. The line reads {line[:_SHOWN_CHARACTERS]!r}") from None


Key = tuple[str, ...]


def _unknown_keys(value: object, schema: inspect.Type, at: Key) -> Iterator[tuple[Key, list[Key]]]:
    """Yield each key that the schema lacks, together with the valid keys of the same table."""
    if isinstance(schema, inspect.StructType) and isinstance(value, dict):
        fields = {field.encode_name: field.type for field in schema.fields}
        for key, item in value.items():
            if key in fields:
                yield from _unknown_keys(item, fields[key], (*at, key))
            else:
                yield (*at, key), [(*at, name) for name in fields]
    elif isinstance(schema, inspect.DictType) and isinstance(value, dict):
        for key, item in value.items():
            yield from _unknown_keys(item, schema.value_type, (*at, key))
    elif isinstance(schema, inspect.VarTupleType) and isinstance(value, list):
        for item in value:
            yield from _unknown_keys(item, schema.item_type, at)


def _wrong_entries(value: object, kind: Any, at: Key, hook: Callable[[type, Any], Any] | None) -> Iterator[Key]:
    """Yield the keys of invalid dict entries. msgspec writes `[...]` for such a key, so each entry is tried in turn."""
    if not isinstance(value, dict):
        return
    if get_origin(kind) is dict:
        for key, item in value.items():
            try:
                msgspec.convert(item, get_args(kind)[1], dec_hook=hook)
            except msgspec.ValidationError:
                yield *at, key
    elif isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        for field in msgspec.structs.fields(kind):
            yield from _wrong_entries(value.get(field.encode_name), field.type, (*at, field.encode_name), hook)


def _all_keys(schema: inspect.Type, at: Key) -> Iterator[Key]:
    if isinstance(schema, inspect.StructType):
        for field in schema.fields:
            yield (*at, field.encode_name)
            yield from _all_keys(field.type, (*at, field.encode_name))
    elif isinstance(schema, inspect.DictType):
        yield from _all_keys(schema.value_type, (*at, "*"))


def _nearest(wrong: Key, keys: list[Key]) -> Key | None:
    """Return the valid key that is most like the wrong key, or None if no key is near.

    Only the last parts are compared, so that a valid key in the wrong table is found. In a near tie, a key of the same
    table wins.
    """

    def similarity(key: Key) -> float:
        return SequenceMatcher(None, wrong[-1].lower(), key[-1]).ratio()

    near = [key for key in keys if similarity(key) >= _NEAR]
    return max(near, key=lambda key: similarity(key) + (0.2 if key[:-1] == wrong[:-1] else 0), default=None)


def _dotted(key: Key) -> str:
    return ".".join(part if re.fullmatch(r"[\w-]+", part) else f'"{printable(part)}"' for part in key)
