"""Reads the Standard Workload Format of the Parallel Workloads Archive.

Each line is a job with 18 fields, or more at some sites.
"""

import re
from collections.abc import Iterable

from sojourn.simulator.rows import MISSING, BadLine, TraceBuilder, parse_number
from sojourn.text import KIB

FIELDS = 18
_SIZE = re.compile(r"[;#\s]*Max(Procs|Nodes)\s*:\s*([1-9][0-9]{0,8})\b", re.IGNORECASE)
_PARTIAL_STATUSES = {2.0, 3.0, 4.0}  # These lines repeat, piece by piece, a job that was swapped out.


def is_job(line: str) -> bool:
    fields = line.split()
    return len(fields) > 4 and all(re.fullmatch(r"[-+.0-9eE]+", field) for field in fields[1:5])


def read(lines: Iterable[str], rows: TraceBuilder) -> None:
    sizes: dict[str, int] = {}
    widest = 0.0
    for line in lines:
        if size := _SIZE.match(line):
            sizes.setdefault(size[1].lower(), int(size[2]))
        fields = line.partition(";")[0].partition("#")[0].split()
        if not fields or (not widest and not is_job(line) and not fields[0].isdigit()):  # a title, or column names
            continue
        if len(fields) < FIELDS:
            raise BadLine(f"it has {len(fields)} fields, and a job in the Standard Workload Format has {FIELDS}")
        cpu_seconds = parse_number(fields[3], "the run time")
        tasks = parse_number(fields[4], "the number of processors")
        if cpu_seconds == MISSING:
            cpu_seconds = parse_number(fields[5], "the CPU time")
        if tasks <= 0:
            tasks = parse_number(fields[7], "the number of processors requested")
        widest = max(widest, tasks, 1)
        if fields[10].isalpha() or parse_number(fields[10], "the status") not in _PARTIAL_STATUSES:
            user = None if fields[11] == "-1" else fields[11]
            size_bytes = parse_number(fields[6], "the memory") * KIB
            rows.add(parse_number(fields[1], "the submit time"), cpu_seconds, user, tasks, size_bytes)
        if rows.is_full:
            break
    rows.hosts = sizes.get("procs") or max(sizes.get("nodes", 0), int(widest))
