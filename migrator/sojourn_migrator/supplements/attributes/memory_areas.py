"""Carries the seals, locks, protection keys and names of memory areas, and refuses an area with an unknown flag.

Reading smaps is slow, so during the freeze this uses the copy that native/preload_open_files.c makes when CRIU reads
that file.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sojourn.model.record import Record
from sojourn_migrator.linux import remote_syscalls
from sojourn_migrator.linux.remote_syscalls import Syscall
from sojourn_migrator.memory import layout
from sojourn_migrator.supplements.base import KERNEL_STATE, StoppedTask, Supplement, TaskProcesses

_SEALED, _LOCKED, _LOCKED_ON_FAULT = b"sl", b"lo", b"lf"
# These flags follow from how an area is mapped, or CRIU sets them again.
_RESTORED = b"rd wr ex sh mr mw me ms gd ac nr ht dp sr rr dc dd mg hg nh wf gu ss bt"
# The kernel sets these flags on its own areas, to track writes, and on mapped devices, which another check refuses.
_HARMLESS = b"pf io de mm dw ar sd uw um"
_KNOWN = frozenset((*_RESTORED.split(), *_HARMLESS.split(), _SEALED, _LOCKED, _LOCKED_ON_FAULT))
_FLAGS = re.compile(rb"VmFlags:((?<=\nVmFlags:).*)")
_ANY_KEY = re.compile(rb"ProtectionKey: +[1-9]")
_AREA = re.compile(rb"^(\w+)-(\w+) (...). \S+ \S+ \d+ *(.*)\n((?:[A-Z].*\n)+?)VmFlags:(.*)", re.MULTILINE)
_KEY = re.compile(rb"^ProtectionKey: +(\d+)", re.MULTILINE)
_NAME = re.compile(rb"\[anon(?:_shmem)?:(.*)\]")
_PR_SET_VMA = 0x53564D41
_MLOCK_ONFAULT = 1
_SPECIAL_MEMORY = "has memory that is sealed, locked on fault or under a protection key"


class SavedArea(Record, frozen=True):
    """Records the attributes of one memory area that CRIU does not restore reliably."""

    pid: int
    start: int
    size_bytes: int
    protection: int
    key: int
    name: bytes
    is_sealed: bool
    is_locked: bool
    is_locked_on_fault: bool


class MemoryAreas(Supplement[list[SavedArea]]):
    """Saves each memory area that is sealed, locked, named or under a protection key."""

    name = "memory-areas"

    def inspect(self, task: TaskProcesses) -> str | None:
        areas = []
        for pid in set(task.threads.values()):
            with suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/{pid}/smaps", "rb") as smaps:
                areas += _special_areas(task, pid, smaps.read())
        return f"it {_SPECIAL_MEMORY}" if self.is_needed(areas) else None

    async def save(self, task: StoppedTask) -> list[SavedArea]:
        return []

    def patch(self, task: StoppedTask, saved: list[SavedArea]) -> None:
        for pid in task.pids:
            copy = task.images / f"smaps-{pid}"
            if pid != task.shepherd:
                saved += _special_areas(task, pid, (copy if copy.exists() else Path(f"/proc/{pid}/smaps")).read_bytes())
            copy.unlink(missing_ok=True)

    def is_needed(self, saved: list[SavedArea]) -> bool:
        return any(area.key or area.is_sealed or area.is_locked_on_fault for area in saved)

    async def restore(self, task: StoppedTask, saved: list[SavedArea]) -> None:
        if not (saved and remote_syscalls.SUPPORTED):
            return
        # CRIU locks an area itself, unless the process shares it with its parent. The results are not checked, because
        # mlock2 reports a failure for an unreadable area even though it has locked it.
        underlocked = {
            pid for pid in {area.pid for area in saved} if layout.sizes(pid)["VmLck"] < _locked_bytes(saved, pid)
        }
        await task.tracer.calls(_lock_call(area) for area in saved if area.is_locked and area.pid in underlocked)
        # A failure is ignored: a kernel that cannot name areas would not have let the program name them either.
        await task.tracer.calls(_name_call(area) for area in saved if area.name)
        await task.tracer.require((call for area in saved for call in _required_calls(area)), "a seal, a lock or a key")


def _locked_bytes(areas: list[SavedArea], pid: int) -> int:
    return sum(area.size_bytes for area in areas if area.is_locked and area.pid == pid)


def _call(area: SavedArea, name: str, *arguments: int | bytes) -> Syscall:
    return Syscall(area.pid, area.pid, name, arguments)


def _lock_call(area: SavedArea) -> Syscall:
    return _call(area, "mlock2", area.start, area.size_bytes, _MLOCK_ONFAULT * area.is_locked_on_fault)


def _name_call(area: SavedArea) -> Syscall:
    return _call(area, "prctl", _PR_SET_VMA, 0, area.start, area.size_bytes, area.name + b"\0")


def _required_calls(area: SavedArea) -> Iterator[Syscall]:
    if area.key:
        yield _call(area, "pkey_mprotect", area.start, area.size_bytes, area.protection, area.key)
    if area.is_locked_on_fault:
        yield _lock_call(area)
    if area.is_sealed:
        yield _call(area, "mseal", area.start, area.size_bytes, 0)


def _special_areas(task: TaskProcesses, pid: int, smaps: bytes) -> list[SavedArea]:
    flags = set(b" ".join(set(_FLAGS.findall(smaps))).split())
    for flag in flags - _KNOWN:
        problem = f"has memory with the flag “{flag.decode()}” in its smaps, which Sojourn cannot carry."
        raise task.refusal(KERNEL_STATE, pid, f"{problem} The task can move once that is unmapped.")
    if not (flags & {_SEALED, _LOCKED} or b"[anon" in smaps or _ANY_KEY.search(smaps)):
        return []
    areas = []
    for start, end, access, path, fields, area_flags in _AREA.findall(smaps):
        protection = sum(1 << bit for bit, letter in enumerate(access.decode()) if letter != "-")
        # The kernel gives its own key to execute-only memory, and does so again in the copy.
        key = int(match[1]) if (match := _KEY.search(fields)) and access != b"--x" else 0
        name = match[1] if (match := _NAME.fullmatch(path)) else b""
        # Some kernels seal their own areas in every process.
        is_sealed = _SEALED in area_flags.split() and not path.startswith((b"[v", b"[uprobes"))
        is_locked, on_fault = _LOCKED in area_flags.split(), _LOCKED_ON_FAULT in area_flags.split()
        if key or is_sealed or on_fault:
            task.require_x86(pid, _SPECIAL_MEMORY)
        if key or name or is_sealed or is_locked:
            first, last = int(start, 16), int(end, 16)
            areas.append(SavedArea(pid, first, last - first, protection, key, name, is_sealed, is_locked, on_fault))
    return areas
