"""The interface for the shell, which implements `sojourn map`."""

import hashlib
import io
import os
import queue
import stat
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from sojourn.errors import SojournError, explain
from sojourn.packets import events, items
from sojourn.packets.dispatcher import Packet
from sojourn.packets.frames import PacketResult
from sojourn.packets.items import CommandTemplate, InputItem
from sojourn.packets.pool import WorkerPool
from sojourn.packets.progress import ProgressLine
from sojourn.system import descriptors
from sojourn.text import printable

WINDOW = 50_000  # the most items that may be read but not yet printed
_SHOWN_BYTES = 80


class ShellMap:
    """Runs a command for each input item. One thread submits the items, and the calling thread prints the results."""

    def __init__(
        self, pool: WorkerPool, template: CommandTemplate, *, keyed: bool, in_order: bool, barrier: bool, bar: bool
    ) -> None:
        self._pool, self._dispatcher, self._template = pool, pool.dispatcher, template
        self._keyed, self._in_order, self._barrier = keyed, in_order, barrier
        self._bar = ProgressLine() if bar else None
        self._lock, self._window = threading.Lock(), threading.Semaphore(WINDOW)
        self._items: dict[int, InputItem] = {}  # by packet, until the result has been printed
        self._order: deque[int] = deque()
        self._held_back: set[int] = set()  # packets that finished out of order, whose output waits in the ledger
        self._read_count = self._done = self._failed = self._replayed = 0
        self._total: int | None = None  # an estimate, until the input has ended
        self._input_ended = False
        self._terminal_fds = [fd for fd in (1, 2) if os.isatty(fd)]

    def run(self, file: io.BufferedReader, *, nul: bool) -> bool:
        """Run all items, and return whether every one succeeded."""
        threading.Thread(target=self._submit_all, args=(file, nul), daemon=True).start()
        while not self._input_ended or self._items:
            with suppress(queue.Empty):
                self._handle_event(self._dispatcher.events.get(timeout=0.5))
            self._show_progress()
        self._show_progress(last=True)
        if self._failed:
            self._say(f"{self._failed} of {self._read_count} failed.")
        return not self._failed

    def _submit_all(self, file: io.BufferedReader, nul: bool) -> None:
        try:
            for item in self._read_items(file, nul):
                if item.problem:
                    self._dispatcher.events.put(events.Callback(partial(self._refuse, item)))
                    continue
                payload = self._template.fill(item)
                key = hashlib.blake2b(payload, digest_size=16).digest() if self._keyed else None
                with self._lock:
                    packet = self._dispatcher.submit(Packet(b"", payload, key=key))
                    self._items[packet] = InputItem(item.line, item.text[: _SHOWN_BYTES + 1])
                    if self._in_order:
                        self._order.append(packet)
            if self._barrier:
                self._dispatcher.add_barrier()
            self._dispatcher.events.put(events.Callback(self._end_input))
        except SojournError as error:
            self._dispatcher.fail(error)
        except Exception as error:
            self._dispatcher.fail(SojournError(f"The input cannot be read: {explain(error)}."))

    def _read_items(self, file: io.BufferedReader, nul: bool) -> Iterator[InputItem]:
        """Yield the items, waiting while the window is full, and estimate their total from the file position."""
        status, fd = os.fstat(file.fileno()), file.fileno()
        start = file.tell() if stat.S_ISREG(status.st_mode) else None
        for item in items.read(file, nul=nul):
            self._window.acquire()
            self._read_count += 1
            if start is not None and self._read_count % (WINDOW // 50) == 0:
                share = (os.lseek(fd, 0, os.SEEK_CUR) - start) / max(status.st_size - start, 1)
                self._total = int(self._read_count / min(share, 1))
            yield item._replace(text=item.text[: _SHOWN_BYTES + 1]) if item.problem else item

    def _end_input(self) -> None:
        self._input_ended, self._total = True, self._read_count

    def _refuse(self, item: InputItem) -> None:
        self._done += 1
        self._print(item, PacketResult(problem=item.problem))

    def _handle_event(self, event: events.Event) -> None:
        match event:
            case events.PacketsFinished(packets, replayed):
                self._done += len(packets)
                self._replayed += replayed * len(packets)
                for packet in self._ready_to_print(packets):
                    ((_, outcome),) = self._dispatcher.take([packet])
                    self._print(self._items.pop(packet), outcome)
            case events.UserMessage(text):
                self._say(text)
            case events.PoolFailed(error):
                self._write(2, b"")
                raise error
            case events.Callback(function):
                function()

    def _ready_to_print(self, finished: list[int]) -> list[int]:
        with self._lock:  # The lock also ensures that the submitting thread has recorded these packets' items.
            if not self._in_order:
                return finished
            self._held_back.update(finished)
            ready = []
            while self._order and self._order[0] in self._held_back:
                ready.append(self._order.popleft())
            self._held_back.difference_update(ready)
            return ready

    def _print(self, item: InputItem, outcome: PacketResult) -> None:
        self._window.release()
        for fd, data in ((1, outcome.data), (2, outcome.errors)):
            if data:
                self._write(fd, data)
        if outcome.failed:
            self._failed += 1
            shown = item.text[:_SHOWN_BYTES].decode(errors="replace") + "…" * (len(item.text) > _SHOWN_BYTES)
            self._write(2, b"\n" if outcome.errors[-1:] not in b"\n" else b"")
            self._say(f"line {item.line} ({shown}) failed. {outcome.failure_reason}")

    def _say(self, text: str) -> None:
        self._write(2, f"sojourn: {printable(text)}\n".encode())

    def _write(self, fd: int, data: bytes) -> None:
        if self._bar and fd in self._terminal_fds:
            self._bar.erase_before(data or b"\n")
        descriptors.write(fd, data)

    def _show_progress(self, *, last: bool = False) -> None:
        if self._bar:
            total, workers = self._total and max(self._total, self._read_count), len(self._pool.autoscaler.workers)
            self._bar.show(self._done, self._replayed, self._failed, total, workers, last=last)
