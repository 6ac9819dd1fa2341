"""Computes a digest of Python objects that stays the same in the next run of the same program.

A plain pickle differs between runs. It contains each set in that run's order, a random id for each class of `__main__`,
and the line numbers of code.
"""

import dis
import hashlib
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, EnumType
from functools import cached_property, lru_cache
from types import CodeType, FunctionType, SimpleNamespace

import cloudpickle

_CONSTANTS = (int, float, complex, str, bytes, tuple, list, dict, set, frozenset)


def fingerprint(value: object) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    _Pickler(SimpleNamespace(write=digest.update)).dump(value)
    return digest.digest()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: object) -> None:
        super().__init__(file, protocol=4)
        self._seen: dict[int, int] = {}

    def persistent_id(self, value: object) -> object:
        """Return a stable value to pickle in place of `value`, or None to pickle `value` itself."""
        if isinstance(value, set | frozenset):
            return sorted(map(fingerprint, value))
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if not isinstance(value, FunctionType | type):
            return None
        name = f"{value.__module__}.{value.__qualname__}"
        if id(value) in self._seen or not (value.__module__ == "__main__" or "<" in name):
            return f"{name} {self._seen.get(id(value))}"
        self._seen[id(value)] = len(self._seen)
        if isinstance(value, type):
            return name, value.__bases__, [*_members(value)]
        used = [(key, value.__globals__[key]) for key in _global_names(value.__code__) if key in value.__globals__]
        return name, value.__code__, value.__defaults__, value.__kwdefaults__, [*_closure_values(value)], used


@lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> list[str]:
    """Return the names of the globals that the code, or any code nested in it, reads."""
    names = [op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    return names + [name for inner in code.co_consts if isinstance(inner, CodeType) for name in _global_names(inner)]


def _closure_values(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            yield cell.cell_contents


def _members(kind: type) -> Iterator[tuple[str, object]]:
    """Yield the methods, properties and constants that the class's author wrote."""
    if isinstance(kind, EnumType):
        yield from ((one.name, one.value) for one in list[Enum](kind))
    for name, member in vars(kind).items():
        if isinstance(member, _CONSTANTS) and not name.endswith("_"):
            yield name, member
        for function in _functions_in(member):
            # Recognise a dataclass's generated methods by name. That they were compiled from a string proves nothing,
            # because so is all the code of `python -c`.
            is_generated = "__create_fn__" in function.__code__.co_qualname
            if function.__module__ == kind.__module__ and not is_generated:
                yield name, function


def _functions_in(member: object) -> list[FunctionType]:
    """Return the functions behind a class member, without their decorators."""
    parts: list[object] = [member.func] if isinstance(member, cached_property) else [member]
    if isinstance(member, property):
        parts = [member.fget, member.fset, member.fdel]
    return [plain for part in parts if isinstance(plain := _unwrapped(part), FunctionType)]


def _unwrapped(member: object) -> object:
    is_wrapper = isinstance(member, FunctionType | staticmethod | classmethod) and hasattr(member, "__wrapped__")
    return _unwrapped(getattr(member, "__wrapped__")) if is_wrapper else member  # noqa: B009
