"""Hosts and costs, from the way that they are typed."""

from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from sojourn.errors import ErrorKind, SojournError
from sojourn.simulator.costs import FREE, Costs
from sojourn.simulator.workload import AMPLE_BYTES, MAX_HOSTS, Machine, Trace
from sojourn.text import MIB, parse_duration, parse_size

_MAX_CORES, _SLOWEST, _FASTEST = 4096, 0.01, 10_000.0
_MAX_COST_SECONDS = 3600.0
_OF_STARTS, _OF_MOVES = ("submit", "start"), ("source", "destination", "freeze")


def machines(texts: Iterable[str]) -> tuple[Machine, ...]:
    found: list[Machine] = []
    for text in texts:
        try:
            count, machine = _kind(text)
        except ValueError:
            limits = f"up to {_MAX_CORES} cores, a speed from {_SLOWEST:g} to {_FASTEST:g}, and 1MiB or more"
            message = f"--hosts cannot be {text!r}. Write it like 6 or 2,cores=4,speed=1.5,memory=8GiB, with {limits}."
            raise SojournError(message, ErrorKind.USAGE) from None
        if len(found) + count > MAX_HOSTS:
            raise SojournError(f"At most {MAX_HOSTS:,} hosts can be simulated.", ErrorKind.USAGE)
        found += [machine] * count
    return tuple(found)


def machines_of(trace: Trace, path: Path) -> tuple[Machine, ...]:
    if trace.hosts is None:
        raise SojournError(f"{path} does not say how many hosts there are. Give --hosts.", ErrorKind.USAGE)
    if trace.hosts > MAX_HOSTS:
        advice = f"At most {MAX_HOSTS:,} hosts can be simulated, so give larger ones, like --hosts 1000,cores=16."
        raise SojournError(f"{path} is of {trace.hosts:,} processors. {advice}", ErrorKind.USAGE)
    return (Machine(),) * trace.hosts


def _kind(text: str) -> tuple[int, Machine]:
    count, *parts = text.lower().replace(" ", "").split(",")
    traits = dict(part.split("=") for part in parts)
    cores, speed = int(traits.pop("cores", "1")), float(traits.pop("speed", "1"))
    memory_bytes = min(AMPLE_BYTES, parse_size(traits.pop("memory"))) if "memory" in traits else AMPLE_BYTES
    if (
        traits
        or int(count) < 1
        or memory_bytes < MIB
        or not (1 <= cores <= _MAX_CORES and _SLOWEST <= speed <= _FASTEST)
    ):
        raise ValueError(text)
    return int(count), Machine(cores, speed, memory_bytes)


def costs(texts: Iterable[str], *, free: bool) -> Costs:
    chosen = FREE if free else Costs()
    for text in texts:
        name, _, duration = text.lower().partition("=")
        part = (name := name.strip()).removesuffix("-per-mib")
        try:
            seconds = parse_duration(duration)
        except ValueError:
            seconds = -1
        if not (name in _OF_STARTS or part in _OF_MOVES) or not 0 <= seconds <= _MAX_COST_SECONDS:
            names = ", ".join((*_OF_STARTS, *_OF_MOVES, *(f"{one}-per-mib" for one in _OF_MOVES)))
            message = f"--cost cannot be {text!r}. Write it like freeze=200ms, up to 1h, for one of {names}."
            raise SojournError(message, ErrorKind.USAGE)
        if name in _OF_STARTS:
            chosen = replace(chosen, **{f"{name}_seconds": seconds})
        else:
            price = replace(getattr(chosen, part), **{"seconds" if name == part else "per_mib_seconds": seconds})
            chosen = replace(chosen, **{part: price})
    return chosen
