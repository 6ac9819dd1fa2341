"""Reads the lengths of arm64's scalable vectors that a new program gets on this host."""

from sojourn.system.procfs import read


def default_bytes() -> dict[str, int]:
    """Return the length for "sve" and for "sme", leaving out a unit that the processor or the kernel lacks."""
    lengths = {unit: read(f"/proc/sys/abi/{unit}_default_vector_length") for unit in ("sve", "sme")}
    return {unit: int(text) for unit, text in lengths.items() if text}
