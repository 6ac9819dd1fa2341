"""`sojourn map`, and the line protocol from C."""

import os
import pty
import re
import signal
import subprocess
from contextlib import suppress

import pytest

from tests.cluster.lab import PROGRAMS, until

LINES = ["a b", ' it\'s "so" ', "$(touch run) `touch run`; touch run", "*", "-n", "{}", "a\\nb", "größe 東京 שלום 😀"]


def run_map(lab, *arguments, **options):
    return lab.sh("h2", "sojourn", "map", *arguments, user="user1", **options)


def script(text):
    return "--", "sh", "-c", text, "sh", "{}"


def no_worker_is_left(lab):
    until(lambda: not lab.ask("h1", "sojourn", "ps"), "the workers to end")


def test_a_c_program_submits_gives_receipts_and_waits_at_a_barrier(lab):
    said = lab.sh("h3", lab.compile(PROGRAMS / "packet_words.c"), user="user1")
    assert (said.stdout, said.stderr) == ("200 right at the barrier\n201 results, receipts asked for\n", "")


def test_packets_can_start_the_main_program_and_ends_with_its_status(lab):
    main = """sh -c 'read -r hello; echo submit a some text; read -r reply; printf %s "$reply" >&2; exit 9'"""
    said = lab.sh("h1", "sojourn", "packets", "--main", main, "--", "wc", "-w", user="user1", expect=9)
    assert said.stderr == r"result a 2\n"


def test_each_line_is_one_argument_and_never_reaches_a_shell(lab):
    data = ("\ufeff" + "\r\n\r\n".join(LINES)).encode() + b"\ncaf\xe9"
    said = run_map(lab, "-j1", "--", "printf", "<%s>", input=data, text=False)
    assert (said.stdout, said.stderr) == ("".join(f"<{line}>" for line in LINES).encode() + b"<caf\xe9>", b"")
    assert not (lab.shared / "run").exists()


def test_nuls_can_separate_the_items_and_the_command_has_the_callers_environment(lab):
    command = "sh", "-c", 'echo "$MARK $PYTHONHOME $(id -un) [$1]$(cat)"', "sh", "%"
    arguments = "env", "MARK=é", "PYTHONHOME=/nowhere", "sojourn", "map"
    said = lab.sh("h1", *arguments, "-0", "-P1", "-I%", *command, user="user1", input="a\nb\0 \0")
    assert said.stdout == "é /nowhere user1 [a\nb]\né /nowhere user1 [ ]\n"


def test_output_is_kept_whole_and_comes_as_it_is_ready_or_in_order(lab):
    # Each waits for the next one in mid-output, so they overlap and finish backwards.
    chain = (
        'echo "$1 begins"; touch $0$1; until [ -e $0$(($1 + 1)).seen -o $1 = 2 ]; do sleep 0.02; done; echo "$1 ends"'
    )
    options = {"user": "user1", "stdin": subprocess.PIPE, "bufsize": 0}
    free = lab.begin("h1", "sojourn", "map", "--", "sh", "-c", chain, "free", **options)
    free.stdin.write(b"1\n2\n")
    assert free.stdout.readline() + free.stdout.readline() == b"2 begins\n2 ends\n"
    until((lab.shared / "free1").exists, "the first to begin")
    (lab.shared / "free2.seen").touch()
    assert free.communicate() == (b"1 begins\n1 ends\n", b"")
    ordered = run_map(lab, "-k", "-j2", "--", "sh", "-c", f"{chain}; touch $0$1.seen", "kept", input="1\n2\n")
    assert ordered.stdout == "1 begins\n1 ends\n2 begins\n2 ends\n"


def test_failures_are_retried_named_and_counted_and_the_rest_is_done(lab):
    cases = """echo $1 >>tries; case $1 in
        flaky) [ $(grep -c flaky tries) = 2 ] || exit 1;;
        bad*) printf oops >&2; exit 7;;
    esac; echo $1 is done"""
    said = run_map(
        lab, "-k", "-j1", "--retries", "1", *script(cases), input="a\0b\nflaky\n\nbad\x1bc\ngood\n", expect=1
    )
    assert said.stdout == "flaky is done\ngood is done\n"
    assert said.stderr.splitlines() == [
        r"sojourn: line 1 (a\x00b) failed. It has a NUL, which no argument can. If NULs separate the items, use -0.",
        "oops",
        r"sojourn: line 4 (bad\x1bc) failed. Its status was 7.",
        "sojourn: 2 of 4 failed.",
    ]
    assert sorted((lab.shared / "tries").read_text().split()) == ["bad\x1bc", "bad\x1bc", "flaky", "flaky", "good"]


def test_a_run_is_stopped_at_the_time_limit_and_its_output_so_far_is_printed(lab):
    said = run_map(lab, "--timeout", "2s", *script("echo so far; exec sleep $1"), input="600\n", expect=1)
    assert said.stdout == "so far\n"
    assert said.stderr.startswith("sojourn: line 1 (600) failed. It was stopped at its time limit of 2.0 s.\n")


def test_a_terminal_shows_progress_with_an_estimate(lab):
    ours, theirs = pty.openpty()
    wait = "[ $1 = 1 ] || until [ -e bar.go ]; do sleep 0.02; done"
    mapping = lab.begin(
        "h1", "sojourn", "map", "-j1", *script(wait), user="user1", stdin=subprocess.PIPE, stderr=theirs
    )
    os.close(theirs)
    mapping.stdin.write(b"1\n2\n")
    mapping.stdin.close()
    shown = b""
    while not re.search(rb" 50% 1/2, 1 worker, about [\d.]+ s left", shown):
        shown += os.read(ours, 4096)
    (lab.shared / "bar.go").touch()
    with suppress(OSError):
        while data := os.read(ours, 4096):
            shown += data
    os.close(ours)
    assert shown.endswith(b" 100% 2/2\r\n")
    assert (mapping.wait(), mapping.stdout.read()) == (0, b"")


def test_an_interrupted_map_goes_on_from_its_ledger(lab):
    step = "echo $1 >>steps; [ $1 != c ] || until [ -e steps.go ]; do sleep 0.02; done"
    step += "; [ $1 != b -o -e steps.go ] && echo $1"
    arguments, steps = ("-k", "-j1", "--ledger", "steps.ledger", *script(step)), lab.shared / "steps"
    first = lab.begin("h2", "sojourn", "map", *arguments, user="user1", stdin=subprocess.PIPE, bufsize=0)
    first.stdin.write(b"a\nb\nc\n")
    assert first.stderr.readline() == b"sojourn: line 2 (b) failed. Its status was 1.\n"
    until(lambda: "c" in steps.read_text(), "the third to begin")
    first.send_signal(signal.SIGINT)
    assert first.wait() in (-signal.SIGINT, 128 + signal.SIGINT)
    assert (first.stdout.read(), first.stderr.read()) == (b"a\n", b"")
    no_worker_is_left(lab)

    (lab.shared / "steps.go").touch()
    assert "of other work: it was made by `sojourn map -- sh -c" in run_map(lab, *arguments[:4], "ls", expect=3).stderr
    assert "of other work: it does not have this run's first" in run_map(lab, *arguments, input="z\n", expect=3).stderr
    assert run_map(lab, *arguments, input="a\nb\nc\n", expect=1).stdout == "a\nc\n"
    assert run_map(lab, "--retry-failed", *arguments, input="a\nb\nc\n").stdout == "a\nb\nc\n"
    assert steps.read_text().split() == [*"abccb"]


def test_it_ends_quietly_when_nobody_reads_an_endless_run(lab):
    said = lab.sh("h1", "sh", "-c", "yes | sojourn map -j1 echo | head -2", user="user1")
    assert (said.stdout, said.stderr) == ("y\ny\n", "")
    no_worker_is_left(lab)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (("sh", "-c", "echo {}"), 2, "would run whatever a line holds"),
        (("--hosts", "lab-*", "echo"), 2, "No host matches 'lab-*'"),
        (("-a", "missing", "echo"), 1, "missing: No such file"),
        (("--memory", "900T", "echo"), 1, "No worker can be started"),
        (("./missing",), 1, "line 1 (a) failed. ./missing cannot be run: No such file"),
    ],
)
def test_what_cannot_work_says_why(lab, arguments, status, words):
    assert words in run_map(lab, *arguments, input="a\n", expect=status).stderr
