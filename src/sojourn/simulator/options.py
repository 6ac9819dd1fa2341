"""Parses the `--hosts` and `--cost` options of `sojourn simulate`."""

from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from sojourn.errors import ErrorKind, SojournError
from sojourn.simulator.costs import FREE, Costs
from sojourn.simulator.workload import MAX_HOSTS, UNLIMITED_BYTES, Machine, Trace
from sojourn.text import MIB, parse_duration, parse_size

_MAX_CORES, _SLOWEST, _FASTEST = 4096, 0.01, 10_000.0
_MAX_COST_SECONDS = 3600.0
_FIXED_COSTS, _MOVE_COSTS = ("submit", "start", "pause"), ("source", "destination", "freeze")


def parse_hosts(texts: Iterable[str]) -> tuple[Machine, ...]:
    parsed: list[Machine] = []
    for text in texts:
        try:
            count, machine = _parse_host_group(text)
        except ValueError:
            limits = f"up to {_MAX_CORES} cores, a speed from {_SLOWEST:g} to {_FASTEST:g}, and 1MiB or more"
            message = f"--hosts cannot be {text!r}. Write it like 6 or 2,cores=4,speed=1.5,memory=8GiB, with {limits}."
            raise SojournError(message, ErrorKind.USAGE) from None
        if len(parsed) + count > MAX_HOSTS:
            raise SojournError(f"At most {MAX_HOSTS:,} hosts can be simulated.", ErrorKind.USAGE)
        parsed += [machine] * count
    return tuple(parsed)


def hosts_for_trace(trace: Trace, path: Path) -> tuple[Machine, ...]:
    if trace.hosts is None:
        raise SojournError(f"{path} does not say how many hosts there are. Give --hosts.", ErrorKind.USAGE)
    if trace.hosts > MAX_HOSTS:
        advice = f"At most {MAX_HOSTS:,} hosts can be simulated, so give larger ones, like --hosts 1000,cores=16."
        raise SojournError(f"{path} was recorded on {trace.hosts:,} processors. {advice}", ErrorKind.USAGE)
    return (Machine(),) * trace.hosts


def check_alike(machines: tuple[Machine, ...], option: str) -> None:
    """Refuse speeds and memory sizes, which the option's simulation does not model."""
    if any(one.speed != machines[0].speed or one.memory_bytes != UNLIMITED_BYTES for one in machines):
        problem = f"With {option}, all hosts are equally fast and have ample memory."
        raise SojournError(f"{problem} Give --hosts only a number and cores, like 8,cores=16.", ErrorKind.USAGE)


def check_batch_pool(trace: Trace, machines: tuple[Machine, ...]) -> None:
    """Refuse hosts that the simulated batch queue does not model, or on which some job could never start."""
    check_alike(machines, "--batch")
    if (widest := max(job.tasks for job in trace.jobs)) > (cores := sum(one.cores for one in machines)):
        problem = f"A job has {widest:,} tasks, and would wait for ever on {cores:,} core{'s' * (cores > 1)}."
        raise SojournError(f"{problem} Give more with --hosts.", ErrorKind.USAGE)


def _parse_host_group(text: str) -> tuple[int, Machine]:
    count, *parts = text.lower().replace(" ", "").split(",")
    fields = dict(part.split("=") for part in parts)
    cores, speed = int(fields.pop("cores", "1")), float(fields.pop("speed", "1"))
    memory_bytes = min(UNLIMITED_BYTES, parse_size(fields.pop("memory"))) if "memory" in fields else UNLIMITED_BYTES
    is_in_range = 1 <= cores <= _MAX_CORES and _SLOWEST <= speed <= _FASTEST and memory_bytes >= MIB
    if fields or int(count) < 1 or not is_in_range:
        raise ValueError(text)
    return int(count), Machine(cores, speed, memory_bytes)


def parse_costs(texts: Iterable[str], *, free: bool) -> Costs:
    chosen = FREE if free else Costs()
    for text in texts:
        name, _, duration = text.lower().partition("=")
        part = (name := name.strip()).removesuffix("-per-mib")
        try:
            seconds = parse_duration(duration)
        except ValueError:
            seconds = -1
        if not (name in _FIXED_COSTS or part in _MOVE_COSTS) or not 0 <= seconds <= _MAX_COST_SECONDS:
            names = ", ".join((*_FIXED_COSTS, *_MOVE_COSTS, *(f"{one}-per-mib" for one in _MOVE_COSTS)))
            message = f"--cost cannot be {text!r}. Write it like freeze=200ms, up to 1h, for one of {names}."
            raise SojournError(message, ErrorKind.USAGE)
        if name in _FIXED_COSTS:
            chosen = replace(chosen, **{f"{name}_seconds": seconds})
        else:
            price = replace(getattr(chosen, part), **{"seconds" if name == part else "per_mib_seconds": seconds})
            chosen = replace(chosen, **{part: price})
    return chosen
