"""The sliding window behind `Executor.map`."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from itertools import islice
from typing import Any


class MapWindow:
    """Submits the input of one `map`, staying a limited number of packets ahead of the results that were taken."""

    def __init__(
        self, packets: Iterator[Future[Any]], window: Callable[[], int], timeout_seconds: float | None, *, ordered: bool
    ) -> None:
        """Submit the first window of packets. Each step of the `packets` iterator submits one packet."""
        self._packets, self._window, self._ordered = packets, window, ordered
        self._deadline = None if timeout_seconds is None else time.monotonic() + timeout_seconds
        self._input_lock = threading.Lock()  # `exhaust` may read the input from another thread.
        self._in_order: deque[Future[Any]] = deque()
        self._untaken: set[Future[Any]] = set()
        self._done: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        # An exception from the input, which is raised after the results of the items before it.
        self._error: Exception | None = None
        self._reading_thread: int | None = None
        self._stopped = False
        self._read(window())
        if self._error and not self._untaken:
            raise self._error

    def exhaust(self) -> None:
        """Submit all the remaining input."""
        # The input iterator itself may call `barrier`, which calls this method.
        if self._reading_thread != threading.get_ident():
            self._read(None)

    def results(self, on_end: Callable[[set[Future[Any]]], None]) -> Iterator[Any]:
        """Yield the results, and finally call `on_end` with the futures whose results were not taken.

        The garbage collector may trigger `on_end`, while any lock is held.
        """
        try:
            while True:
                # Submit in batches, because each submission wakes the dispatcher.
                if (room := self._window() - len(self._untaken)) > self._window() // 8 or not self._untaken:
                    self._read(room)
                if not self._untaken:
                    break
                yield self._next()
            if self._error:
                raise self._error
        finally:
            self._stopped = True
            on_end(self._untaken)

    def _read(self, count: int | None) -> None:
        with self._input_lock:
            self._reading_thread = threading.get_ident()
            try:
                for future in islice(self._packets, 0 if self._stopped else count):
                    self._untaken.add(future)
                    if self._ordered:
                        self._in_order.append(future)
                    else:
                        future.add_done_callback(self._done.put)
            except Exception as error:
                self._error = error
            finally:
                self._reading_thread = None

    def _next(self) -> Any:
        seconds = None if self._deadline is None else max(self._deadline - time.monotonic(), 0)
        try:
            future = self._in_order.popleft() if self._ordered else self._done.get(timeout=seconds)
        except queue.Empty:
            raise TimeoutError from None
        value = future.result(seconds)
        self._untaken.remove(future)
        return value
