"""Finds the code at which a stopped thread will go on: at once, and when its signal handlers return."""

import os
import platform
import re
import struct
from contextlib import suppress
from typing import NamedTuple

from sojourn.system.procfs import read

_STACK_BYTES = 64 << 10  # A handler's frame is looked for in this much of the stack.
_WORD = struct.Struct("Q")


class Position(NamedTuple):
    """Where a thread is: its stack pointer, and the address of its next instruction."""

    stack_pointer: int
    address: int


class _FrameLayout(NamedTuple):
    """Constant bytes in the kernel's signal frame, and where two of the frame's fields are, counted from those."""

    signature: bytes
    address_offset: int
    mask_offset: int


_LAYOUTS = {
    "x86_64": _FrameLayout(struct.pack("4H", 0x33, 0, 0, 0x2B), -16, 24),  # the segment registers
    "aarch64": _FrameLayout(struct.pack("2I", 0x46508001, 528), -24, -424),  # the header of the FPSIMD record
}


def position(pid: int, thread: int) -> Position:
    *_, stack_pointer, address = read(f"/proc/{pid}/task/{thread}/syscall").split()
    return Position(int(stack_pointer, 16), int(address, 16))


def interrupted_addresses(pid: int, stack_pointer: int, status: dict[str, str]) -> list[int]:
    """Return where each signal handler that a thread is running has interrupted it, given the thread's status file.

    A handler runs with its signal blocked, which tells its frame from old frames that are still on the stack.
    """
    stack, addresses = b"", []
    if not ((blocked := int(status["SigBlk"], 16) & int(status["SigCgt"], 16)) and platform.machine() in _LAYOUTS):
        return []
    layout = _LAYOUTS[platform.machine()]
    with suppress(OSError), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        stack = os.pread(memory.fileno(), _STACK_BYTES, stack_pointer)
    for match in re.finditer(re.escape(layout.signature), stack):
        offsets = match.start() + layout.address_offset, match.start() + layout.mask_offset
        if all(0 <= offset <= len(stack) - _WORD.size for offset in offsets):
            address, mask_before = (_WORD.unpack_from(stack, offset)[0] for offset in offsets)
            if blocked & ~mask_before:
                addresses.append(address)
    return addresses
