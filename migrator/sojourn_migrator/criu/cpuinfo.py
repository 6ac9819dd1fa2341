"""CRIU's own judgement of processors, asked before a move and not in its freeze.

A better processor will not always do. libc measures the saved registers once, at a program's start, and would overrun
its stack where they take more room. So CRIU restores only where they are of the same size.
"""

import logging
import platform
import re
import subprocess
from contextlib import suppress
from functools import lru_cache

from sojourn.errors import SojournError, explain
from sojourn_migrator.criu import image
from sojourn_migrator.criu.installation import CriuInstallation

log = logging.getLogger(__name__)
_SECONDS = 10.0
_MOST_BYTES = 4096
# CRIU first probes the kernel, with mounts, and notes the result in /run. Only a keeper's CRIU is to note it there.
_APART = 'mount -t tmpfs criu /run; cd /run; cat >cpuinfo.img; "$@" >&2; cat cpuinfo.img'


def describe(build: CriuInstallation) -> bytes:
    """This host's processor, as CRIU's image. It is empty if CRIU cannot tell, and then only the restore will."""
    if platform.machine() != "x86_64":
        return b""
    try:
        return _ask(build, "dump")
    except SojournError as error:
        log.warning("CRIU cannot describe the processor, so a move to an unlike one will fail late. %s", error)
        return b""


@lru_cache(maxsize=1)
def kind(build: CriuInstallation, description: bytes) -> frozenset[str]:
    """To count among the instructions, so that the balancer does not try a host whose registers are of another size."""
    entries = map(build.module("images.cpuinfo_pb2").cpuinfo_entry.FromString, image.records(description))
    return frozenset(f"xsave:{x86.xsave_size}:{x86.xsave_size_max}" for entry in entries for x86 in entry.x86_entry)


def objection(build: CriuInstallation, description: bytes) -> str | None:
    """Why CRIU would not restore here what has run on that processor. It blocks, once for each description."""
    with suppress(SojournError):
        return _objection(build, description) if 0 < len(description) <= _MOST_BYTES else None
    return None


@lru_cache(maxsize=256)
def _objection(build: CriuInstallation, description: bytes) -> str | None:
    try:
        _ask(build, "check", "--cpu-cap=fpu,ins", description=description)
    except SojournError as error:
        if found := re.search(r"\): cpu: (.*)", str(error)):
            return found[1].strip(" .")[:200]
        raise  # it says nothing of the processor, and is not remembered
    return None


def _ask(build: CriuInstallation, *words: str, description: bytes = b"") -> bytes:
    criu = [*build.command, "--no-default-config", "cpuinfo", *words, "--images-dir=."]
    command = ["unshare", "--mount", "sh", "-ec", _APART, "sh", *criu]
    try:
        done = subprocess.run(command, input=description, capture_output=True, timeout=_SECONDS, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SojournError(explain(error)) from None
    if done.returncode:
        raise SojournError(done.stderr.decode(errors="replace").strip())
    return done.stdout
