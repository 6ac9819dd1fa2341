"""The interface for any language: the line protocol of docs/packets.md.

One thread reads requests, and never waits for the other thread, which writes replies. A main program can therefore
submit any amount before it reads, while the results wait in the ledger.
"""

import hashlib
import io
import re
import select
import threading
from collections.abc import Callable, Iterator
from functools import partial

from sojourn.errors import OWN_FAILURE_CODE, SojournError, explain
from sojourn.packets import events, frames
from sojourn.packets.dispatcher import Dispatcher, Packet
from sojourn.packets.failures import PacketError
from sojourn.packets.frames import PacketResult
from sojourn.system import descriptors
from sojourn.text import printable

VERSION = 1
MAX_NAME_BYTES = 1024
MAX_LINE_BYTES = 4 * frames.MAX_BYTES + 2 * MAX_NAME_BYTES
_POLL_MILLISECONDS = 200
_ESCAPES = {b"\\": b"\\", b"n": b"\n", b"r": b"\r", b"t": b"\t"}
_REQUEST = re.compile(rb"[ \t]*(\S+)(?:[ \t]+(\S+)[ \t]?(.*))?[ \t]*", re.DOTALL)


def escape(data: bytes) -> bytes:
    return data.replace(b"\\", b"\\\\").replace(b"\n", b"\\n").replace(b"\r", b"\\r").replace(b"\0", b"\\x00")


def unescape(text: bytes) -> bytes:
    def decode(match: re.Match[bytes]) -> bytes:
        if len(match[1]) == 3:
            return bytes([int(match[1][1:], 16)])
        if match[1] not in _ESCAPES:
            raise PacketError(f"{match[0].decode(errors='replace')} is not an escape. Write a backslash twice.")
        return _ESCAPES[match[1]]

    data = re.sub(rb"\\(x[0-9a-fA-F]{2}|.?)", decode, text, flags=re.DOTALL)
    if problem := frames.size_problem("The packet", len(data)):
        raise PacketError(problem)
    return data


class LineServer:
    """Serves one main program: it passes request lines to a dispatcher, and writes a reply line for each event."""

    def __init__(self, dispatcher: Dispatcher, command: bytes, requests: io.BufferedReader, replies_fd: int) -> None:
        self._dispatcher, self._command, self._requests, self._replies_fd = dispatcher, command, requests, replies_fd
        self._lock = threading.Lock()
        self._pending_replies = 0  # one for each packet, and one for each barrier
        self._input_ended = self._reader_gone = self._is_done = False
        self._all_valid = True

    def run(self) -> bool:
        """Serve until the input has ended and all replies are sent. Return whether every request was valid."""
        self._reply(b"sojourn-packets %d" % VERSION)
        for work in (self._read_all, self._watch_reader):
            threading.Thread(target=work, daemon=True).start()
        try:
            while not self._is_over():
                self._handle_event(self._dispatcher.events.get())
        finally:
            self._is_done = True
        return self._all_valid

    def _is_over(self) -> bool:
        with self._lock:
            if self._reader_gone and self._pending_replies:
                raise BrokenPipeError
            return (self._input_ended or self._reader_gone) and not self._pending_replies

    def _call_soon(self, function: Callable[..., object], *arguments: object) -> None:
        self._dispatcher.events.put(events.Callback(partial(function, *arguments)))

    def _watch_reader(self) -> None:
        """Detect that the reply pipe has lost its reader, so that work for a killed main program stops at once.

        Otherwise only writing the next result would reveal it.
        """
        poller = select.poll()
        poller.register(self._replies_fd, 0)
        # Poll with a timeout: a poll holds the pipe open, so the main program would never see the pipe's end.
        while not self._is_done:
            if poller.poll(_POLL_MILLISECONDS):
                self._call_soon(setattr, self, "_reader_gone", True)
                return

    # The thread that reads requests runs these methods.

    def _read_all(self) -> None:
        try:
            for number, line in self._lines():
                try:
                    if match := _REQUEST.fullmatch(line):
                        self._handle_request(match[1], match[2] or b"", match[3] or b"")
                    elif line.strip():
                        raise PacketError("Only spaces and tabs may separate the words of a request.")
                except PacketError as error:
                    self._call_soon(self._reply_error, f"line {number}: {error}")
            self._call_soon(self._end_input)
        except SojournError as error:
            self._dispatcher.fail(error)
        except Exception as error:
            self._dispatcher.fail(SojournError(f"The requests cannot be read: {explain(error)}."))

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        for number, line in enumerate(iter(partial(self._requests.readline, MAX_LINE_BYTES), b""), 1):
            if line.endswith(b"\n"):
                yield number, line[:-1].removesuffix(b"\r").removeprefix(b"\xef\xbb\xbf")
            # Keep the start of an overlong line, so that the refusal can name the packet.
            elif len(line) == MAX_LINE_BYTES:
                while (rest := self._requests.readline(1 << 20)) and not rest.endswith(b"\n"):
                    pass
                yield number, line.rstrip(b"\\")
            elif line.strip():  # A main program that was killed may have written half a packet.
                self._call_soon(self._reply_error, f"line {number}: It has no newline, so it may have been cut short.")

    def _handle_request(self, verb: bytes, name: bytes, text: bytes) -> None:
        if verb not in (b"submit", b"receipt", b"supply", b"cancel", b"barrier", b"resume"):
            raise PacketError(f"There is no request {verb[:40].decode(errors='replace')!r}.")
        if verb in (b"barrier", b"resume"):
            if name:
                raise PacketError(f"Nothing may follow `{verb.decode()}`.")
        elif not 0 < len(name) <= MAX_NAME_BYTES or b"\0" in name:
            raise PacketError(f"`{verb.decode()}` needs a name of 1 to {MAX_NAME_BYTES} bytes, with no NUL.")
        elif verb in (b"receipt", b"cancel") and text.strip():
            raise PacketError(f"Only a name may follow `{verb.decode()}`.")
        match verb:
            case b"submit":
                self._submit(name, text)
            case b"receipt":
                self._expect_reply(partial(self._dispatcher.submit, Packet(self._command, None, b"", name, b"receipt")))
            case b"supply":
                self._supply(name, text)
            case b"cancel":
                if packet := self._dispatcher.find_unfinished(name):
                    self._withdraw(packet, b"cancelled %s" % name)
            case b"barrier":
                with self._lock:
                    self._dispatcher.add_barrier()
                    self._pending_replies += 1
            case b"resume":
                while self._expect_reply(self._dispatcher.resume_one):
                    pass

    def _expect_reply(self, submit: Callable[[], object]) -> bool:
        with self._lock:
            self._pending_replies += (is_submitted := bool(submit()))
        return is_submitted

    def _submit(self, name: bytes, text: bytes) -> None:
        try:
            payload = unescape(text)
        except PacketError as error:
            self._call_soon(self._reply, _failure(name, PacketResult(problem=str(error))))
            return
        digest = hashlib.blake2b(payload, digest_size=16).digest()
        self._expect_reply(partial(self._dispatcher.submit, Packet(self._command, payload, None, name, digest)))

    def _supply(self, name: bytes, text: bytes) -> None:
        """Supply a packet's text. A late `supply` is not an error, because a copy may have finished meanwhile."""
        if packet := self._dispatcher.find_unfinished(name):
            try:
                self._dispatcher.supply(packet, unescape(text))
            except PacketError as error:
                self._fail_packet(packet, name, str(error))

    def _fail_packet(self, packet: int, name: bytes, problem: str) -> None:
        self._withdraw(packet, _failure(name, PacketResult(problem=problem)))

    def _withdraw(self, packet: int, reply: bytes) -> None:
        self._dispatcher.withdraw(packet, then=events.Callback(partial(self._send_pending, reply)))

    # The thread that writes replies runs these methods.

    def _handle_event(self, event: events.Event) -> None:
        match event:
            case events.PacketsFinished(packets):
                replies = []
                for name, outcome in self._dispatcher.take(packets):
                    assert name
                    descriptors.write(2, outcome.errors)
                    success = b"result %s %s" % (name, escape(outcome.data))
                    replies.append(_failure(name, outcome) if outcome.failed else success)
                self._send_pending(*replies)
            case events.PayloadWanted(packet, name) if name and self._input_ended:
                self._fail_packet(packet, name, "The input ended before the packet's text was supplied.")
            case events.PayloadWanted(_, name) if name:
                self._reply(b"want %s" % name)
            case events.BarrierPassed():
                self._send_pending(b"barrier")
            case events.UserMessage(text):
                descriptors.write(2, f"sojourn: {printable(text)}\n".encode())
            case events.PoolFailed(error):
                raise error
            case events.Callback(function):
                function()

    def _end_input(self) -> None:
        self._input_ended = True
        self._dispatcher.repeat_payload_requests()

    def _reply_error(self, text: str) -> None:
        self._all_valid = False
        self._reply(b"error %s" % escape(text.encode()))

    def _send_pending(self, *replies: bytes) -> None:
        self._reply(b"\n".join(replies))
        with self._lock:
            self._pending_replies -= len(replies)

    def _reply(self, line: bytes) -> None:
        descriptors.write(self._replies_fd, line + b"\n")


def _failure(name: bytes, outcome: PacketResult) -> bytes:
    return b"failed %s %d %s" % (name, outcome.status or OWN_FAILURE_CODE, escape(outcome.failure_reason.encode()))
