"""The line protocol, with a real dispatcher, ledger and worker. The worker calls in over loopback, and is no task."""

import os
import random
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest

from sojourn.packets import LedgerError, frames, line_protocol
from sojourn.packets.dispatcher import Dispatcher, Handling
from sojourn.packets.ledger import Ledger
from sojourn.packets.line_protocol import LineServer, escape, unescape

WORKER = sys.executable, "-c", "from sojourn.packets.worker import main; main()"


class Talk:
    def __init__(self, requests, replies, ending):
        self.requests, self._replies, self._ending = requests, replies, ending

    def say(self, *requests):
        self.requests.write(b"".join(request + b"\n" for request in requests))

    def hear(self):
        return self._replies.readline().removesuffix(b"\n")

    def ask(self, request):
        self.say(request)
        return self.hear()

    def end(self):
        """Whether every request was understood, and the rest of the replies."""
        self.requests.close()
        rest = self._replies.read().splitlines()
        return self._ending.result(), rest


@contextmanager
def talking(*command, ledger=None, workers=1, seconds=None, **handling):
    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor())
        (book := Ledger(ledger)).claim(b"work", "a test")
        dispatcher = Dispatcher(book, frames.Setup("input", seconds), Handling(**handling))
        dispatcher.listen(listener := socket.create_server(("127.0.0.1", 0)))
        for number in range(workers):
            environment = os.environ | {frames.SECRET_VARIABLE: dispatcher.secret, "SOJOURN_TASK": f"w{number}.0"}
            stack.enter_context(subprocess.Popen([*WORKER, *map(str, listener.getsockname())], env=environment))
        stack.enter_context(closing(dispatcher))
        (source, requests), (replies, sink) = os.pipe(), os.pipe()
        words = b"\0".join(map(os.fsencode, command))
        ending = threads.submit(LineServer(dispatcher, words, open(source, "rb"), sink).run)  # noqa: SIM115
        ending.add_done_callback(lambda _: os.close(sink))
        stack.callback(ending.exception)
        talk = Talk(stack.enter_context(open(requests, "wb", 0)), stack.enter_context(open(replies, "rb")), ending)
        assert talk.hear() == b"sojourn-packets 1"
        yield talk


def test_any_bytes_can_be_written_on_one_line():
    dice = random.Random(1)
    for _ in range(2000):
        data = bytes(dice.choices(b"\\\n\r\0\t xn0\xff", k=dice.randrange(12)))
        assert unescape(escape(data)) == data
        assert not set(escape(data)) & set(b"\n\r\0")
    assert unescape(rb"\x41\xfF\t") == b"A\xff\t"


def test_a_main_program_may_submit_far_more_than_a_pipe_holds_before_it_reads():
    dice = random.Random(2)
    texts = {b"p%d" % number: escape(dice.randbytes(dice.choice((0, 5, 200_000)))) for number in range(30)}
    with talking("cat", workers=2) as talk:
        talk.say(*(b"submit %s %s" % pair for pair in texts.items()), b"barrier")
        is_sound, (*results, last) = talk.end()
    assert (is_sound, last) == (True, b"barrier")
    assert sorted(results) == sorted(b"result %s %s" % pair for pair in texts.items())


def test_a_line_may_come_from_windows_and_keeps_its_spaces(capfd):
    with talking("cat") as talk:
        assert talk.ask(b"\xef\xbb\xbfsubmit a  two  spaces \r") == b"result a  two  spaces "
        assert talk.ask("\r\n \n  submit\t東京".encode()) == "result 東京 ".encode()
        assert talk.end() == (True, [])
    assert capfd.readouterr().err == ""


def test_a_bad_request_is_named_with_its_line_and_the_rest_goes_on():
    bad = {
        b"sbumit a": b"There is no request 'sbumit'",
        b"submit": b"needs a name",
        b"submit " + b"n" * 1025: b"needs a name of 1 to 1024 bytes",
        b"submit\va": b"Only spaces and tabs",
        b"barrier now": b"Nothing follows",
        b"receipt a text": b"Only a name follows",
    }
    with talking("cat") as talk:
        for number, (request, words) in enumerate(bad.items(), 1):
            assert (reply := talk.ask(request)).startswith(b"error line %d: " % number)
            assert words in reply
        assert talk.ask(rb"submit a C:\dos") == rb"failed a 125 \\d is no escape. Write a backslash twice."
        assert talk.ask(b"submit b fine") == b"result b fine"
        talk.requests.write(b"submit c half of a pack")
        assert talk.end() == (False, [b"error line 9: It has no newline, so it may have been cut short."])


def test_whatever_is_said_each_reply_is_of_the_protocol_and_the_end_is_reached():
    dice = random.Random(3)
    verbs = [b"submit", b"submit", b"receipt", b"supply", b"cancel", b"barrier", b"resume", b"", b"\xff"]
    words = [b"a", b"b", b"c", b"d", b"\\", b"\\x4", b"\0", b"\r", b"\xff", b""]
    requests = [b" ".join([dice.choice(verbs), *dice.choices(words, k=dice.randrange(3))]) for _ in range(2000)]
    with talking("cat") as talk:
        talk.say(*requests)
        _, replies = talk.end()
    assert {b"error", b"failed", b"barrier"} <= {reply.split()[0] for reply in replies}
    assert {reply.split()[0] for reply in replies} <= {
        b"result",
        b"failed",
        b"want",
        b"cancelled",
        b"barrier",
        b"error",
    }
    assert replies.count(b"barrier") == sum(
        request.removesuffix(b"\r").strip(b" ") == b"barrier" for request in requests
    )


def test_a_packet_or_a_line_over_the_limit_fails_alone(monkeypatch):
    monkeypatch.setattr(frames, "MAX_BYTES", 1000)
    monkeypatch.setattr(line_protocol, "MAX_LINE_BYTES", 6000)
    with talking("wc", "-c") as talk:
        for size in (1001, 50_000):
            assert talk.ask(b"submit big " + b"x" * size).startswith(b"failed big 125 The packet has ")
        assert talk.ask(b"submit most " + b"\\x41" * 1000) == rb"result most 1000\n"


def test_a_receipt_is_asked_for_at_each_try_and_its_packet_is_never_stored(tmp_path):
    with talking("sh", ledger=tmp_path / "ledger", retries=1) as talk:
        assert talk.ask(b"receipt a") == b"want a"
        assert talk.ask(b"supply a exit 1 # BULK") == b"want a"
        assert talk.ask(b"supply a printf fine # BULK") == b"result a fine"
        assert talk.ask(b"receipt b") == b"want b"
        assert talk.ask(b"cancel b") == b"cancelled b"
        assert talk.ask(b"receipt c") == b"want c"
        assert talk.end() == (True, [b"failed c 125 Its packet was wanted after the end of the input."])
    assert b"fine" in (stored := (tmp_path / "ledger").read_bytes())
    assert b"BULK" not in stored


def test_each_way_to_fail_has_its_status_and_cause():
    with talking("sh", tries=2) as talk:
        assert talk.ask(b"submit a exit 7") == b"failed a 7 Its status was 7."
        assert talk.ask(b"submit b kill -SEGV $$") == b"failed b 139 Its status was 139, as from SIGSEGV."
        assert talk.ask(b"submit c kill -KILL $PPID") == (
            b"failed c 125 The packet killed its worker 2 times. The last time, its process died of SIGKILL."
        )
        assert talk.ask(b"submit d exec yes").startswith(b"failed d 125 Its output is over the limit of 64 MiB.")
        assert talk.ask(b"submit e printf %s ${SOJOURN_PACKETS_SECRET-unset}") == b"result e unset"


def test_the_time_limit_ends_even_a_command_that_ignores_sigterm():
    with talking("sh", seconds=0.2) as talk:
        assert talk.ask(b"submit a trap '' TERM; sleep 600").endswith(b"It was stopped at its time limit of 200 ms.")


def test_cancelling_stops_a_command_and_frees_its_worker(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with talking("sh") as talk:
        talk.say(b"submit a sleep 600 >%s" % bytes(pipe), b"submit a again")
        assert talk.hear() == b"error line 2: This run has a packet of that name already."
        with pipe.open() as held:
            assert talk.ask(b"cancel a") == b"cancelled a"
            assert held.read() == ""
        assert talk.ask(b"submit b printf next") == b"result b next"


def test_a_second_run_gets_old_results_at_once_and_resumes_the_rest(tmp_path):
    ledger, count = tmp_path / "ledger", b"echo >>%s; wc -l <%s" % ((bytes(tmp_path / "runs"),) * 2)
    with talking("sh", ledger=ledger) as talk:
        assert talk.ask(b"submit a " + count) == rb"result a 1\n"
    with talking("sh", ledger=ledger, workers=0) as talk:
        talk.say(b"submit b " + count)
        assert talk.ask(b"submit a " + count) == rb"result a 1\n"
    with talking("sh", ledger=ledger) as talk:
        talk.say(b"resume")
        assert talk.end() == (True, [rb"result a 1\n", rb"result b 2\n"])
    with talking("sh", ledger=ledger, workers=0) as talk:
        talk.say(b"submit a something else")
        with pytest.raises(LedgerError, match="of other work: it has another packet named a"):
            talk.end()
