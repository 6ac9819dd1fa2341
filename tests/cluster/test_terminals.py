"""A person at a real terminal, with an interactive bash on a host. The screen is read through a terminal emulator."""

import os
import secrets
from contextlib import suppress

import pexpect
import pyte
import pytest

from tests.cluster.lab import Witnesses, until

CLEAR = b"\x1b[H\x1b[J"


class Person:
    def __init__(self, lab, host="h1"):
        self._screen = pyte.Screen(100, 30)
        self._stream = pyte.ByteStream(self._screen)
        self._shown = b""
        environment = os.environ | {"TERM": "linux", "PS1": "prompt$ ", "LC_ALL": "C.UTF-8"}
        program, *arguments = lab.argv(host, ["bash", "--norc"], "user1", as_owner=False)
        self.terminal = pexpect.spawn(program, arguments, env=environment, dimensions=(30, 100))
        self.terminal.delaybeforesend = None
        self.sees("prompt$")

    def types(self, keys):
        self.terminal.send(keys)

    def _read(self):
        with suppress(pexpect.TIMEOUT, pexpect.EOF):
            while True:
                self._stream.feed(data := self.terminal.read_nonblocking(1 << 16, 0))
                self._shown += data
        return self._shown

    def screen(self):
        self._read()
        return "\n".join(line.rstrip() for line in self._screen.display).rstrip()

    def sees(self, text):
        try:
            until(lambda: text in self.screen(), repr(text), 30)
        except AssertionError:
            pytest.fail(f"{text!r} never came to the screen:\n{self.screen()}")

    def gets_prompt(self):
        until(lambda: self.screen().endswith("prompt$"), "the prompt", 30)

    def runs(self, command, options=""):
        name = f"t{secrets.token_hex(4)}"
        self.types(f"clear; sojourn run --on h1 --name {name} {options} -- {command}\r")
        # Until the screen is cleared it shows the command as typed, which `sees` would take for its output.
        until(lambda: CLEAR in self._read().partition(name.encode())[2], "the screen to be cleared")
        return name

    def resizes(self, rows, columns):
        self._screen.resize(rows, columns)
        self.terminal.setwinsize(rows, columns)


@pytest.fixture
def person(lab):
    person = Person(lab)
    yield person
    person.terminal.close(force=True)


def test_vim_carries_on_through_a_move_and_a_suspension(lab, person):
    job = person.runs("vim -u NONE -N -n notes")
    person.sees("[New]")
    person.types("ibefore ")
    person.sees("before")
    lab.move(job, "h2", "h3")
    person.types("after\x1b")
    person.sees("before after")
    person.types("\x1a")
    person.sees("Stopped")
    assert lab.show(job)["state"] == "suspended"
    lab.move(job, "h1")
    person.resizes(20, 77)
    person.types("clear; fg\r")
    person.sees("before after")
    person.types(":echo &columns . 'x' . &lines\r")
    until(lambda: person.types(":echo &columns . 'x' . &lines\r") or "77x20" in person.screen(), "vim to have the size")
    person.types(":wq\r")
    lab.sh("h1", "sojourn", "wait", job)
    assert (lab.shared / "notes").read_text() == "before after\n"


def test_top_carries_on(lab, person):
    job = person.runs("top -d 0.2")
    person.sees("PID USER")
    lab.move(job, "h2")
    person.types("h")
    person.sees("Help for Interactive Commands")
    person.types("q")
    person.sees("PID USER")
    person.types("q")
    lab.sh("h1", "sojourn", "wait", job)


def test_a_python_prompt_keeps_its_state_its_half_typed_line_and_its_interrupt(lab, person):
    job = person.runs("python3 -q")
    person.sees(">>>")
    person.types("import os, time; x = 6\r")
    person.types("print(x * 7, os.get_term")
    person.sees("get_term")
    lab.move(job, "h2")
    person.types("inal_size()[0]); time.sleep(600)\r")
    person.sees("42 100")
    person.types("\x03")
    person.sees("KeyboardInterrupt")
    person.types("exit(3)\r")
    person.gets_prompt()
    person.types("echo status $?\r")
    person.sees("status 3")


def test_modes_and_typed_ahead_input_survive(lab, person):
    gate = secrets.token_hex(4)
    script = f"stty erase '#' -echoctl; a=$(stty -a); echo set; until [ -e {gate} ]; do sleep .05; done; "
    script += 'read one; cat; read two; [ "$a" = "$(stty -a)" ] && echo "[$one] [$two]" </dev/tty >/dev/tty'
    (lab.shared / f"{gate}.sh").write_text(script)
    (lab.shared / f"{gate}.sh").chmod(0o644)
    job = person.runs(f"sh {gate}.sh")
    person.sees("set")
    person.types("first\rfor cat\r\x04halfx")
    person.sees("halfx")
    lab.move(job, "h2", "h3")
    person.types("# typed\r")
    person.sees("half typed")
    (lab.shared / gate).touch()
    person.sees("for cat\n[first] [half typed]")
    assert person.screen().count("first") == 2


@pytest.mark.parametrize("options", ["", "-n 2"])
@pytest.mark.parametrize("wake", ["fg", "bg"])
def test_control_z_stops_the_whole_job_and_then_the_command(lab, person, options, wake):
    witnesses = Witnesses(lab, 2 if options else 1)
    person.types(f"sojourn run --name {witnesses.name} {options} {' '.join(witnesses.command)}\r")
    witnesses.ready()
    person.types("\x1a")
    person.sees("Stopped")
    assert witnesses.stand_still()
    person.types(f"{wake}\r")
    witnesses.go_on()
    if wake == "bg":
        person.types("echo the shell $((6 * 7))\r")
        person.sees("the shell 42")
    else:
        person.types("\x03")
        until(lambda: len(witnesses.noted(2)) == (10 if options else 3), "the interrupt")
    foreground = [name for name in witnesses.names if name[2:] in ("first", "child", "grandchild")]
    from_terminal = [] if options else [(name, number) for name in foreground for number in (18, 20)]
    interrupts = [(name, 2) for name in (witnesses.names if options else foreground) if wake == "fg"]
    assert witnesses.finish() == sorted(from_terminal + interrupts)


@pytest.mark.parametrize("options", ["--tty", "--no-tty"])
def test_the_escape_key_detaches_and_attach_returns_from_another_host(lab, person, options):
    job = person.runs("sh -c 'while read line; do echo \"<$line>\"; done'", options)
    lab.await_name(job)
    person.types("one\r")
    person.sees("<one>")
    person.types("\x1d")
    person.sees("goes on")
    person.gets_prompt()
    other = Person(lab, "h3")
    other.types(f"sojourn attach {job}\r")
    other.types("two\n")
    other.sees("<two>")
    assert "<one>" not in other.screen()
    other.types("\x04")
    lab.sh("h1", "sojourn", "wait", job)
    other.terminal.close(force=True)


def test_a_hang_up_is_passed_on(lab, person):
    witnesses = Witnesses(lab)
    person.types(f"sojourn run --name {witnesses.name} {' '.join(witnesses.command)}\r")
    witnesses.ready()
    person.terminal.close()
    until(lambda: set(witnesses.noted(1)) == set(witnesses.names), "the hang-up")
    witnesses.finish()


def test_the_terminal_is_given_back_as_it_was(lab, person):
    person.types("a=$(stty -g); sojourn run stty raw -echo; [ $a = $(stty -g) ] && echo same $((1 + 1))\r")
    person.sees("same 2")


def test_a_shell_in_the_task_keeps_its_job_control(lab, person):
    job = person.runs("env PS1=inner: bash --norc")
    person.sees("inner:")
    lab.move(job, "h2", "h3")
    person.types("sh -c 'echo sub$0; exec sleep 600' shell\r")
    person.sees("subshell")
    person.types("\x1a")
    person.sees("Stopped")
    lab.move(job, "h1")
    person.types("fg\r")
    until(lambda: "S+" in lab.sh("h1", "ps", "-C", "sleep", "-o", "stat=").stdout, "it to have the foreground")
    person.types("\x03")
    person.sees("^C")
    person.types("exit $?\r")
    lab.sh("h1", "sojourn", "wait", job, expect=130)


def test_a_program_that_reads_dev_tty_gets_its_answer_after_a_move(lab, person):
    job = person.runs("sh -c 'exec 3</dev/tty; echo asking; read word <&3; echo heard $word >/dev/tty'")
    person.sees("asking")
    lab.move(job, "h2", "h3")
    person.types("this\r")
    person.sees("heard this")


def test_a_paste_that_fills_the_terminals_queue_survives_moves(lab, person):
    job = person.runs("sh -c 'echo set; until [ -e paste.go ]; do sleep .05; done; cat >pasted'")
    person.sees("set")
    lines = [f"line {number} {'x' * 30}\n" for number in range(1000)]
    for line in lines:
        person.types(line)
        person.screen()
    lab.move(job, "h2", "h3")
    (lab.shared / "paste.go").touch()
    person.types("\x04")
    until(lambda: person.screen() and lab.show(job)["ended_at"], "its end")
    assert (lab.shared / "pasted").read_text() == "".join(lines)
