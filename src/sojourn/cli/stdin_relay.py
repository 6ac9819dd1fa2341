"""Passes an attached command's input on to its task, through moves and restores."""

import os
import threading
from contextlib import suppress

from sojourn.client.connection import Client
from sojourn.errors import SojournError
from sojourn.messages import task_requests
from sojourn.model.tasks import StreamPosition, TaskInfo
from sojourn.text import MIB, format_size

REMEMBERED_BYTES = 16 * MIB  # of what the task has had, in case a restore takes it back
_PIECE_BYTES = 1 << 16


class StdinRelay:
    """One thread gives it input, and another runs it, so that a task which takes none never blocks the keyboard."""

    def __init__(self, task: TaskInfo, attachment: task_requests.Attachment) -> None:
        self._task, self._ticket, self._is_typed = task, attachment.ticket, os.isatty(0)
        self._data = bytearray()
        self._start = self._sent = attachment.input_offset  # of `_data`; and how much the task has
        self._ended = self._closed = False
        self._rewinds = 0
        self._change = threading.Condition()

    def give(self, data: bytes) -> None:
        """Empty for the end."""
        with self._change:
            ahead = MIB if self._is_typed else _PIECE_BYTES
            self._change.wait_for(lambda: len(self._unsent()) < ahead or (self._closed and self._is_typed))
            self._data += b"" if self._closed and self._is_typed else data
            self._ended = not data
            self._change.notify_all()

    def rewind(self, rewind: StreamPosition) -> None:
        with self._change:
            if self._is_typed:  # keys are not typed again
                self._data, self._start = self._unsent(), rewind.input_offset
            elif rewind.input_offset < self._start:
                limit = format_size(REMEMBERED_BYTES)
                raise SojournError(f"{self._task.task} needs input again that is gone: only the last {limit} are kept.")
            self._sent, self._closed, self._rewinds = rewind.input_offset, False, self._rewinds + 1
            self._change.notify_all()

    def run(self) -> None:
        client = Client()
        with suppress(SojournError):  # the reader of the output meets the same trouble, and reports it
            while True:
                with self._change:
                    self._change.wait_for(lambda: not self._closed and (self._ended or self._unsent()))
                    piece, rewinds = bytes(self._unsent()[:_PIECE_BYTES]), self._rewinds
                    ask = task_requests.WriteInput(self._task.task, self._sent, piece, self._ticket)
                taken = client.insist(ask, lambda _: None)
                with self._change:
                    if rewinds == self._rewinds:
                        self._note(taken, ending=not piece)
                    self._change.notify_all()

    def _note(self, taken: int | None, *, ending: bool) -> None:
        if taken is None or (ending and self._task.tty):
            self._closed = True
        elif taken >= self._sent:  # or it has been restored, and word of that is on its way
            self._sent = min(taken, self._start + len(self._data))
            if (excess := self._sent - self._start - REMEMBERED_BYTES) > 0:
                del self._data[:excess]
                self._start += excess

    def _unsent(self) -> bytearray:
        return self._data[self._sent - self._start :]
