"""Hosts are never quite alike: what a task only reads goes with it when the destination's is missing or different."""

import pytest

from tests.cluster.lab import until

WAIT = "echo set; until [ -e go ]; do sleep 0.05; done"
# As a package manager does it: a new file, renamed over the old. It has the same size and date, and one other letter.
UPGRADE_LIBC = """
    libc=$(realpath $(ldd /bin/sh | grep -o '/.*/libc.so.6'))
    sed 's/No such file or directory/No such FILE or directory/' $libc >$libc.new
    chmod --reference $libc $libc.new; touch -r $libc $libc.new; mv $libc.new $libc
"""


def result(lab, job, *route):
    lab.move(job, *route, user="user1")
    (lab.shared / "go").touch()
    lab.sh("h1", "sojourn", "wait", job)
    return lab.logs_of(job).removeprefix("set\n")


@pytest.mark.parametrize("upgraded", ["h1", "h2"])
def test_libc_is_upgraded_mid_run(fresh, upgraded):
    program = "import os, time\nprint('set', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.05)\n"
    job = fresh.start("python3", "-c", program + "print(os.strerror(2))", user="user1")
    fresh.await_output(job, "set")
    fresh.sh(upgraded, "sh", "-ec", UPGRADE_LIBC)
    assert result(fresh, job, "h2", "h3", "h2") == "No such file or directory\n"
    assert "No such FILE" in fresh.sh(upgraded, "cat", "/none", expect=1).stderr


def test_a_program_that_only_one_host_has(fresh):
    fresh.sh("h1", "cp", "/bin/sh", "/usr/local/bin/only-here")
    job = fresh.start("only-here", "-c", f"{WAIT}; /proc/$$/exe -c 'echo again'", user="user1")
    fresh.await_output(job, "set")
    assert result(fresh, job, "h2", "h3") == "again\n"
    fresh.sh("h3", "test", "-e", "/usr/local/bin/only-here", expect=1)


def test_an_input_file_that_differs_at_equal_size_and_date(fresh):
    for host in ("h1", "h2"):
        fresh.sh(host, "sh", "-c", "printf 'first\\n%s\\n' $(hostname) >/opt/input; touch -d 2020-01-01 /opt/input")
    job = fresh.start("sh", "-c", f"exec </opt/input; read line; {WAIT}; cat", user="user1")
    fresh.await_output(job, "set")
    assert result(fresh, job, "h2") == "h1\n"


def test_a_shared_file_that_the_task_both_writes_and_reads_stays_one_file(fresh):
    program = """if True:
        import itertools, os
        writer, reader = open("both", "ab", 0), open("both", "rb", 0)
        print("set", flush=True)
        for number in itertools.count():
            writer.write(b"%d" % number)
            assert reader.read(99) == b"%d" % number
            if os.path.exists("go"):
                break
        print("agreed")
    """
    job = fresh.start("python3", "-c", program, user="user1")
    fresh.await_output(job, "set")
    assert result(fresh, job, "h2", "h3", "h1") == "agreed\n"


def test_a_memory_limit_holds_on_every_host(fresh):
    program = "import os, time\nheld = b'x' * (30 << 20)\nprint('set', flush=True)\n"
    program += "while not os.path.exists('go'): time.sleep(0.05)\nmore = b'x' * (60 << 20)"
    limited = fresh.start("python3", "-c", program, user="user1", options=("--memory", "64M"))
    roomy = fresh.start("python3", "-c", program, user="user1", options=("--memory", "128M"))
    for job in (limited, roomy):
        fresh.await_output(job, "set")
        fresh.move(job, "h2", "h3")
    (fresh.shared / "go").touch()
    until(lambda: fresh.ask("h1", "sojourn", "ps") == [], "both to end")
    assert [fresh.show(job)["exit_code"] for job in (limited, roomy)] == [137, 0]


def test_a_shared_file_that_another_process_keeps_writing(fresh):
    job = fresh.start("sh", "-c", f"exec 3>>log 4<>log; {WAIT}; echo last >&3", user="user1")
    fresh.await_output(job, "set")
    other = fresh.begin("h3", "sh", "-c", "while :; do echo other >>log; sleep 0.005; done", user="user1")
    fresh.move(job, "h2", "h3")
    other.kill()
    result(fresh, job)
    assert "last\n" in (fresh.shared / "log").read_text()
