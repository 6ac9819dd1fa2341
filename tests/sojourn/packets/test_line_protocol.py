"""Tests the line protocol with a real dispatcher, ledger and worker. The worker is a plain process on loopback."""

import os
import random
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest

from sojourn.packets import LedgerError, frames, line_protocol
from sojourn.packets.dispatcher import Dispatcher, RetryPolicy
from sojourn.packets.ledger import Ledger
from sojourn.packets.line_protocol import LineServer, escape, unescape

WORKER = sys.executable, "-c", "from sojourn.packets.worker import main; main()"


class Client:
    def __init__(self, requests, replies, finished):
        self.requests, self._replies, self._finished = requests, replies, finished

    def send(self, *requests):
        self.requests.write(b"".join(request + b"\n" for request in requests))

    def receive(self):
        return self._replies.readline().removesuffix(b"\n")

    def request(self, request):
        self.send(request)
        return self.receive()

    def end(self):
        """Close the input, and return whether every request was valid, and the remaining replies."""
        self.requests.close()
        rest = self._replies.read().splitlines()
        return self._finished.result(), rest


@contextmanager
def serving(*command, ledger=None, workers=1, seconds=None, **retry_options):
    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor())
        (opened := Ledger(ledger)).claim(b"work", "a test")
        dispatcher = Dispatcher(opened, frames.Setup("input", seconds), RetryPolicy(**retry_options))
        dispatcher.listen(listener := socket.create_server(("127.0.0.1", 0)))
        for number in range(workers):
            environment = os.environ | {frames.SECRET_VARIABLE: dispatcher.secret, "SOJOURN_TASK": f"w{number}.0"}
            stack.enter_context(subprocess.Popen([*WORKER, *map(str, listener.getsockname())], env=environment))
        stack.enter_context(closing(dispatcher))
        (source, requests), (replies, sink) = os.pipe(), os.pipe()
        words = b"\0".join(map(os.fsencode, command))
        finished = threads.submit(LineServer(dispatcher, words, open(source, "rb"), sink).run)  # noqa: SIM115
        finished.add_done_callback(lambda _: os.close(sink))
        stack.callback(finished.exception)
        client = Client(
            stack.enter_context(open(requests, "wb", 0)), stack.enter_context(open(replies, "rb")), finished
        )
        assert client.receive() == b"sojourn-packets 1"
        yield client


def test_any_bytes_can_be_written_on_one_line():
    rng = random.Random(1)
    for _ in range(2000):
        data = bytes(rng.choices(b"\\\n\r\0\t xn0\xff", k=rng.randrange(12)))
        assert unescape(escape(data)) == data
        assert not set(escape(data)) & set(b"\n\r\0")
    assert unescape(rb"\x41\xfF\t") == b"A\xff\t"


def test_a_main_program_may_submit_far_more_than_a_pipe_holds_before_it_reads():
    rng = random.Random(2)
    texts = {b"p%d" % number: escape(rng.randbytes(rng.choice((0, 5, 200_000)))) for number in range(30)}
    with serving("cat", workers=2) as client:
        client.send(*(b"submit %s %s" % pair for pair in texts.items()), b"barrier")
        all_valid, (*results, last) = client.end()
    assert (all_valid, last) == (True, b"barrier")
    assert sorted(results) == sorted(b"result %s %s" % pair for pair in texts.items())


def test_a_line_may_come_from_windows_and_keeps_its_spaces(capfd):
    with serving("cat") as client:
        assert client.request(b"\xef\xbb\xbfsubmit a  two  spaces \r") == b"result a  two  spaces "
        assert client.request("\r\n \n  submit\t東京".encode()) == "result 東京 ".encode()
        assert client.end() == (True, [])
    assert capfd.readouterr().err == ""


def test_a_bad_request_is_named_with_its_line_and_the_rest_goes_on():
    bad = {
        b"sbumit a": b"There is no request 'sbumit'",
        b"submit": b"needs a name",
        b"submit " + b"n" * 1025: b"needs a name of 1 to 1024 bytes",
        b"submit\va": b"Only spaces and tabs",
        b"barrier now": b"Nothing may follow",
        b"receipt a text": b"Only a name may follow",
    }
    with serving("cat") as client:
        for number, (request, words) in enumerate(bad.items(), 1):
            assert (reply := client.request(request)).startswith(b"error line %d: " % number)
            assert words in reply
        assert client.request(rb"submit a C:\dos") == rb"failed a 125 \\d is not an escape. Write a backslash twice."
        assert client.request(b"submit b fine") == b"result b fine"
        client.requests.write(b"submit c half of a pack")
        assert client.end() == (False, [b"error line 9: It has no newline, so it may have been cut short."])


def test_random_requests_get_only_valid_replies_and_the_server_finishes():
    rng = random.Random(3)
    verbs = [b"submit", b"submit", b"receipt", b"supply", b"cancel", b"barrier", b"resume", b"", b"\xff"]
    words = [b"a", b"b", b"c", b"d", b"\\", b"\\x4", b"\0", b"\r", b"\xff", b""]
    requests = [b" ".join([rng.choice(verbs), *rng.choices(words, k=rng.randrange(3))]) for _ in range(2000)]
    with serving("cat") as client:
        client.send(*requests)
        _, replies = client.end()
    assert {b"error", b"failed", b"barrier"} <= {reply.split()[0] for reply in replies}
    kinds = {b"result", b"failed", b"want", b"cancelled", b"barrier", b"error"}
    assert {reply.split()[0] for reply in replies} <= kinds
    assert replies.count(b"barrier") == sum(
        request.removesuffix(b"\r").strip(b" ") == b"barrier" for request in requests
    )


def test_a_packet_or_a_line_over_the_limit_fails_alone(monkeypatch):
    monkeypatch.setattr(frames, "MAX_BYTES", 1000)
    monkeypatch.setattr(line_protocol, "MAX_LINE_BYTES", 6000)
    with serving("wc", "-c") as client:
        for size in (1001, 50_000):
            assert client.request(b"submit big " + b"x" * size).startswith(b"failed big 125 The packet has ")
        assert client.request(b"submit most " + b"\\x41" * 1000) == rb"result most 1000\n"


def test_a_receipt_is_asked_for_at_each_try_and_its_packet_is_never_stored(tmp_path):
    with serving("sh", ledger=tmp_path / "ledger", retries=1) as client:
        assert client.request(b"receipt a") == b"want a"
        assert client.request(b"supply a exit 1 # BULK") == b"want a"
        assert client.request(b"supply a printf fine # BULK") == b"result a fine"
        assert client.request(b"receipt b") == b"want b"
        assert client.request(b"cancel b") == b"cancelled b"
        assert client.request(b"receipt c") == b"want c"
        assert client.end() == (True, [b"failed c 125 The input ended before the packet's text was supplied."])
    assert b"fine" in (stored := (tmp_path / "ledger").read_bytes())
    assert b"BULK" not in stored


def test_each_way_to_fail_has_its_status_and_cause():
    with serving("sh", tries=2) as client:
        assert client.request(b"submit a exit 7") == b"failed a 7 Its status was 7."
        assert client.request(b"submit b kill -SEGV $$") == b"failed b 139 Its status was 139, as from SIGSEGV."
        assert client.request(b"submit c kill -KILL $PPID") == (
            b"failed c 125 The packet killed its worker 2 times. The last time, its process died of SIGKILL."
        )
        assert client.request(b"submit d exec yes").startswith(b"failed d 125 Its output is over the limit of 64 MiB.")
        assert client.request(b"submit e printf %s ${SOJOURN_PACKETS_SECRET-unset}") == b"result e unset"


def test_the_time_limit_ends_even_a_command_that_ignores_sigterm():
    with serving("sh", seconds=0.2) as client:
        assert client.request(b"submit a trap '' TERM; sleep 600").endswith(
            b"It was stopped at its time limit of 200 ms."
        )


def test_cancelling_stops_a_command_and_frees_its_worker(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with serving("sh") as client:
        client.send(b"submit a sleep 600 >%s" % bytes(pipe), b"submit a again")
        assert client.receive() == b"error line 2: This run has a packet of that name already."
        with pipe.open() as held:
            assert client.request(b"cancel a") == b"cancelled a"
            assert held.read() == ""
        assert client.request(b"submit b printf next") == b"result b next"


def test_a_second_run_gets_old_results_at_once_and_resumes_the_rest(tmp_path):
    ledger, count = tmp_path / "ledger", b"echo >>%s; wc -l <%s" % ((bytes(tmp_path / "runs"),) * 2)
    with serving("sh", ledger=ledger) as client:
        assert client.request(b"submit a " + count) == rb"result a 1\n"
    with serving("sh", ledger=ledger, workers=0) as client:
        client.send(b"submit b " + count)
        assert client.request(b"submit a " + count) == rb"result a 1\n"
    with serving("sh", ledger=ledger) as client:
        client.send(b"resume")
        assert client.end() == (True, [rb"result a 1\n", rb"result b 2\n"])
    with serving("sh", ledger=ledger, workers=0) as client:
        client.send(b"submit a something else")
        with pytest.raises(LedgerError, match="of other work: it has another packet named a"):
            client.end()
