"""Finds a process's vDSO, and the old vDSO that CRIU keeps as a proxy after a move between unlike kernels."""

import ctypes
import os
import re
import struct
from contextlib import suppress
from typing import NamedTuple

_AREA = re.compile(rb"^(\w+)-(\w+) .* \[vdso\]$", re.MULTILINE)
# CRIU writes this over the start of the vDSO that the proxy jumps to: a signature, the proxy's address, a version, and
# the address of the proxy's data pages.
_MARK, _SIGNATURE = struct.Struct("8sQ8xQ"), b"CRIUvDSO"


class Proxy(NamedTuple):
    """The start addresses of the proxy's two mappings. Both look like anonymous memory."""

    code: int
    data: int


def vdso_in(maps: bytes) -> range:
    """Return the addresses of the kernel's own vDSO, given the text of a maps file."""
    end = maps.find(b" [vdso]\n")
    match = _AREA.match(maps, maps.rfind(b"\n", 0, end) + 1) if end >= 0 else None
    return range(int(match[1], 16), int(match[2], 16)) if match else range(0)


def vdso_of(pid: int) -> range:
    with open(f"/proc/{pid}/maps", "rb") as maps:
        return vdso_in(maps.read())


def has_getrandom() -> bool:
    """Return whether this kernel's vDSO has getrandom, which Linux 6.11 added."""
    vdso = vdso_of(os.getpid())
    return bool(re.search(rb"__(vdso|kernel)_getrandom\0", ctypes.string_at(vdso.start, len(vdso))))


def find(pid: int, vdso: range) -> Proxy | None:
    with suppress(OSError, struct.error), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        signature, *addresses = _MARK.unpack(os.pread(memory.fileno(), _MARK.size, vdso.start))
        return Proxy(*addresses) if signature == _SIGNATURE else None
    return None
