"""The main programs of the benchmark `packets`, run on a host: packets_main.py NAME NUMBER... prints NAME's figures.

`dask` is for Debian's Python, which has no Sojourn, so each function imports what it needs.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

PACKET_SECONDS = 0.1


def nothing(number: int) -> int:
    return number


def spin(_: int) -> float:
    """Returns how long its CPU time took to get."""
    began, end = time.monotonic(), time.process_time() + PACKET_SECONDS
    while time.process_time() < end:
        pass
    return time.monotonic() - began


def nap(_: int) -> None:
    time.sleep(PACKET_SECONDS)


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    began = time.monotonic()
    work(*arguments)
    return time.monotonic() - began


def _pool(workers: int, **options: Any) -> Any:
    """Return a pool once every worker runs, as a Dask cluster's do before it is timed."""
    from sojourn.packets import Executor

    pool = Executor(workers, **options)
    while len(pool.workers) < workers:
        list(pool.map(nap, range(workers)))
    return pool


def dask(workers: int, packets: int) -> float:
    from distributed import Client

    with Client(n_workers=workers, threads_per_worker=1, dashboard_address=None, host="127.0.0.1") as client:

        def run(count: int) -> None:
            assert client.gather(client.map(nothing, range(count), pure=False)) == list(range(count))

        run(100)
        return packets / _seconds(run, packets)


def empty(workers: int, packets: int) -> dict[str, float]:
    def mapped() -> None:
        assert list(pool.map(nothing, range(packets))) == list(range(packets))

    def submitted() -> None:
        futures = [pool.submit(nothing, number) for number in range(packets)]
        assert [future.result() for future in futures] == list(range(packets))

    with _pool(workers, ledger=f"ledger-{os.getpid()}", hosts="h2,h3") as pool:
        return {"map": packets / _seconds(mapped), "submit": packets / _seconds(submitted)}


def efficiency(workers: int, each: int, asleep: int) -> dict[str, float]:
    began = time.monotonic()
    with _pool(workers, ledger=f"ledger-{os.getpid()}", cpus=0.1 if asleep else 1) as pool:
        start_seconds = time.monotonic() - began
        seconds = _seconds(lambda: list(pool.map(nap if asleep else spin, range(workers * each))))
    return {"share": each * PACKET_SECONDS / seconds, "start_seconds": start_seconds}


def barrier(*counts: int) -> dict[str, Any]:
    def finish(count: int, *, hurried: bool) -> None:
        futures = [pool.submit(spin, number) for number in range(count)]
        if hurried:
            pool.barrier()
        took.extend(future.result(0 if hurried else None) for future in futures)

    took: list[float] = []
    with _pool(3) as pool:
        finish(3, hurried=False)  # one on each host
        slowness = max(took) / min(took)
        plain = [_seconds(lambda count=count: finish(count, hurried=False)) for count in counts]
        hurried = [_seconds(lambda count=count: finish(count, hurried=True)) for count in counts]
    return {"slowness": slowness, "plain": plain, "hurried": hurried}


def memory(workers: int, packets: int) -> dict[str, float]:
    def peak_bytes() -> int:
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))

    with _pool(workers, ledger=f"ledger-{os.getpid()}") as pool:
        began = time.monotonic()
        for number, result in enumerate(pool.map(nothing, (number for number in range(packets)))):
            assert result == number
            if number == packets // 10:
                early_bytes = peak_bytes()
        assert number == packets - 1
        return {"early": early_bytes, "late": peak_bytes(), "seconds": time.monotonic() - began}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*map(int, sys.argv[2:]))))
