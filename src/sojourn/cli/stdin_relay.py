"""Relays an attached command's standard input to its task, across moves and restores."""

import os
import threading
from contextlib import suppress

from sojourn.client.connection import Client
from sojourn.errors import SojournError
from sojourn.messages import task_requests
from sojourn.model.tasks import StreamPosition, TaskInfo
from sojourn.text import MIB, format_size

REMEMBERED_BYTES = 16 * MIB  # This much delivered input is kept, in case a restore rewinds the task.
_PIECE_BYTES = 1 << 16


class StdinRelay:
    """Buffers input and sends it to a task.

    One thread calls `put` and another calls `run`, so that a task that reads no input never blocks the keyboard.
    """

    def __init__(self, task: TaskInfo, attachment: task_requests.Attachment) -> None:
        self._task, self._ticket, self._is_terminal = task, attachment.ticket, os.isatty(0)
        self._data = bytearray()
        # The stream offsets at which `_data` begins, and up to which the task has been given input.
        self._start = self._sent = attachment.input_offset
        # Whether the input has reached its end, and whether the task takes no more input.
        self._ended = self._closed = False
        self._rewinds = 0
        self._changed = threading.Condition()

    def put(self, data: bytes) -> None:
        """Add input, and wait first if too much is still unsent. Empty data marks the end of the input."""
        with self._changed:
            max_unsent = MIB if self._is_terminal else _PIECE_BYTES
            self._changed.wait_for(lambda: len(self._unsent()) < max_unsent or (self._closed and self._is_terminal))
            self._data += b"" if self._closed and self._is_terminal else data
            self._ended = not data
            self._changed.notify_all()

    def rewind(self, rewind: StreamPosition) -> None:
        """Go back to the input offset to which a restore has rewound the task."""
        with self._changed:
            if self._is_terminal:  # Keystrokes are not replayed.
                self._data, self._start = self._unsent(), rewind.input_offset
            elif rewind.input_offset < self._start:
                limit = format_size(REMEMBERED_BYTES)
                raise SojournError(f"{self._task.task} needs input again that is gone: only the last {limit} are kept.")
            self._sent, self._closed, self._rewinds = rewind.input_offset, False, self._rewinds + 1
            self._changed.notify_all()

    def run(self) -> None:
        client = Client()
        with suppress(SojournError):  # The thread that reads the output meets the same error, and reports it.
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: not self._closed and (self._ended or self._unsent()))
                    piece, rewinds = bytes(self._unsent()[:_PIECE_BYTES]), self._rewinds
                    request = task_requests.WriteInput(self._task.task, self._sent, piece, self._ticket)
                taken = client.call_retrying(request, lambda _: None)
                with self._changed:
                    if rewinds == self._rewinds:
                        self._acknowledge(taken, ending=not piece)
                    self._changed.notify_all()

    def _acknowledge(self, taken: int | None, *, ending: bool) -> None:
        """Record the reply to `WriteInput`, and discard delivered input beyond `REMEMBERED_BYTES`."""
        if taken is None or (ending and self._task.tty):
            self._closed = True
        # A lower count means that the task was restored, and `rewind` is about to be called.
        elif taken >= self._sent:
            self._sent = min(taken, self._start + len(self._data))
            if (excess := self._sent - self._start - REMEMBERED_BYTES) > 0:
                del self._data[:excess]
                self._start += excess

    def _unsent(self) -> bytearray:
        return self._data[self._sent - self._start :]
