"""Parses the options --cpus, --hosts and --memory, which `run`, `map` and `packets` share."""

from sojourn.errors import ErrorKind, SojournError
from sojourn.model.limits import MAX_CPUS, MAX_GLOB_LENGTH, MAX_GLOBS, MIN_CPUS, MIN_MEMORY_BYTES
from sojourn.model.selectors import split_globs
from sojourn.text import format_size, parse_size, quoted


def parse_cores(text: str) -> float:
    try:
        cores = float(text)
    except ValueError:
        raise ValueError(f"{quoted(text)} is not a number; write it like 2 or 0.5") from None
    if not MIN_CPUS <= cores <= MAX_CPUS:
        raise ValueError(f"it must be from {MIN_CPUS} to {MAX_CPUS}.")
    return cores


def parse_globs(texts: tuple[str, ...]) -> tuple[str, ...]:
    globs = tuple(glob for text in texts for glob in split_globs(text))
    if (texts and not 0 < len(globs) <= MAX_GLOBS) or any(len(g) > MAX_GLOB_LENGTH for g in globs):
        limits = f"1 to {MAX_GLOBS} patterns of at most {MAX_GLOB_LENGTH} characters"
        raise SojournError(f"--hosts takes {limits}.", ErrorKind.USAGE)
    return globs


def parse_memory_limit(text: str) -> int:
    if not MIN_MEMORY_BYTES <= (size := parse_size(text)) < 1 << 62:
        raise ValueError(f"it must be at least {format_size(MIN_MEMORY_BYTES)}, and no more than exists.")
    return size
