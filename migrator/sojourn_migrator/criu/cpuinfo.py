"""Asks CRIU whether two processors are compatible, before a move and not during its freeze.

A better processor is not always compatible. libc measures the size of the saved registers (the XSAVE area) once, when a
program starts, and would overrun its stack on a processor where they take more room. CRIU therefore restores only where
that size is the same.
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
_TIMEOUT_SECONDS = 10.0
_MAX_BYTES = 4096
# CRIU first probes the kernel, which involves mounts, and caches the result in /run. Only a keeper's CRIU may write
# that cache, so this script gives CRIU a private /run.
_WITH_PRIVATE_RUN = 'mount -t tmpfs criu /run; cd /run; cat >cpuinfo.img; "$@" >&2; cat cpuinfo.img'


def describe(criu: CriuInstallation) -> bytes:
    """Return CRIU's image of this host's processor.

    The result is empty if CRIU cannot describe the processor. A mismatch is then found only by the restore.
    """
    if platform.machine() != "x86_64":
        return b""
    try:
        return _run_cpuinfo(criu, "dump")
    except SojournError as error:
        log.warning("CRIU cannot describe the processor, so a move to an incompatible one fails late. %s", error)
        return b""


@lru_cache(maxsize=1)
def xsave_flags(criu: CriuInstallation, description: bytes) -> frozenset[str]:
    """Return the processor's XSAVE sizes as flags to list among its instruction sets.

    The balancer then does not try a host whose saved registers have another size.
    """
    entries = map(criu.module("images.cpuinfo_pb2").cpuinfo_entry.FromString, image.records(description))
    return frozenset(f"xsave:{x86.xsave_size}:{x86.xsave_size_max}" for entry in entries for x86 in entry.x86_entry)


def incompatibility(criu: CriuInstallation, description: bytes) -> str | None:
    """Return why CRIU would not restore a task from the described processor here, or None if no reason is known.

    This blocks while CRIU runs, which is once for each description.
    """
    with suppress(SojournError):
        return _check_processor(criu, description) if 0 < len(description) <= _MAX_BYTES else None
    return None


@lru_cache(maxsize=256)
def _check_processor(criu: CriuInstallation, description: bytes) -> str | None:
    try:
        _run_cpuinfo(criu, "check", "--cpu-cap=fpu,ins", description=description)
    except SojournError as error:
        if match := re.search(r"\): cpu: (.*)", str(error)):
            return match[1].strip(" .")[:200]
        raise  # This failure says nothing about the processor, and raising keeps it out of the cache.
    return None


def _run_cpuinfo(criu: CriuInstallation, *arguments: str, description: bytes = b"") -> bytes:
    criu_command = [*criu.command, "--no-default-config", "cpuinfo", *arguments, "--images-dir=."]
    command = ["unshare", "--mount", "sh", "-ec", _WITH_PRIVATE_RUN, "sh", *criu_command]
    try:
        done = subprocess.run(command, input=description, capture_output=True, timeout=_TIMEOUT_SECONDS, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SojournError(explain(error)) from None
    if done.returncode:
        raise SojournError(done.stderr.decode(errors="replace").strip())
    return done.stdout
