"""One `map` of an executor: it submits its input a window ahead of the results that have been taken."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from itertools import islice
from typing import Any


class MapWindow:
    def __init__(
        self, packets: Iterator[Future[Any]], window: Callable[[], int], timeout_seconds: float | None, *, ordered: bool
    ) -> None:
        """Each step of `packets` submits one."""
        self._packets, self._window, self._ordered = packets, window, ordered
        self._deadline = None if timeout_seconds is None else time.monotonic() + timeout_seconds
        self._turn = threading.Lock()  # for the input, which `exhaust` may read from another thread
        self._in_order: deque[Future[Any]] = deque()
        self._open: set[Future[Any]] = set()
        self._done: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        self._error: Exception | None = None  # of the input; it comes after the results of what was before it
        self._reader: int | None = None
        self._stopped = False
        self._read(window())
        if self._error and not self._open:
            raise self._error

    def exhaust(self) -> None:
        """Submits all the rest."""
        if self._reader != threading.get_ident():  # the input itself may wait at a barrier
            self._read(None)

    def results(self, on_end: Callable[[set[Future[Any]]], None]) -> Iterator[Any]:
        """`on_end` gets the futures that nobody wants any more. The collector may call it, under any lock."""
        try:
            while True:
                # In batches, since each wakes the dispatcher.
                if (room := self._window() - len(self._open)) > self._window() // 8 or not self._open:
                    self._read(room)
                if not self._open:
                    break
                yield self._next()
            if self._error:
                raise self._error
        finally:
            self._stopped = True
            on_end(self._open)

    def _read(self, count: int | None) -> None:
        with self._turn:
            self._reader = threading.get_ident()
            try:
                for future in islice(self._packets, 0 if self._stopped else count):
                    self._open.add(future)
                    if self._ordered:
                        self._in_order.append(future)
                    else:
                        future.add_done_callback(self._done.put)
            except Exception as error:
                self._error = error
            finally:
                self._reader = None

    def _next(self) -> Any:
        seconds = None if self._deadline is None else max(self._deadline - time.monotonic(), 0)
        try:
            future = self._in_order.popleft() if self._ordered else self._done.get(timeout=seconds)
        except queue.Empty:
            raise TimeoutError from None
        value = future.result(seconds)
        self._open.remove(future)
        return value
