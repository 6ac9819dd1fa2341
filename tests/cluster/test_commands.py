"""`sojourn run` behaves like the command itself, and the other commands tell the truth about it."""

import os
import signal
import subprocess

import pytest

from tests.cluster.lab import BY_HAND, until

RUN = ("sojourn", "run", "--on", "h2", "--")


def test_streams_and_status_come_back_byte_for_byte(lab):
    data = os.urandom(3 << 20)
    done = lab.sh(
        "h1", *RUN, "sh", "-c", "cat; echo oops >/dev/stderr; exit 3", user="user1", input=data, text=False, expect=3
    )
    assert (done.stdout, done.stderr) == (data, b"oops\n")


def test_arguments_and_environment_arrive_as_typed(lab):
    show = """sh -c 'env | grep -av ^SOJOURN_ | sort; printf "[%s]" "$@"' - "" "a b" '$HOME' -n"""
    script = f"""env -i PATH="$PATH" "A=$(printf '\\377 x')" B= "$@" {show}"""
    plain, through = (lab.sh("h1", "sh", "-c", script, "-", *run, user="user1", text=False).stdout for run in ((), RUN))
    assert through == plain
    assert plain.endswith(b"[][a b][$HOME][-n]")


def test_the_task_has_the_callers_groups_and_no_more(lab):
    uid, groups = lab.sh("h1", "id", "-u", "user1").stdout.strip(), ",".join(map(str, range(2000, 2300)))
    as_user = ("setpriv", f"--reuid={uid}", "--regid=1999", f"--groups={groups}")
    look = ("grep", "-E", "^(Uid|Gid|Groups|CapEff|CapPrm|SigIgn|SigBlk)", "/proc/self/status")
    through = lab.sh("h1", *as_user, *RUN, *look).stdout
    assert f"Uid:\t{uid}\t{uid}\t{uid}\t{uid}\nGid:\t1999\t1999\t1999\t1999\n" in through
    assert f"Groups:\t{groups.replace(',', ' ')} \n" in through
    assert through.count("\t0000000000000000\n") == 4
    assert lab.sh("h1", *RUN, "ls", "/proc/self/fd").stdout.split() == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    ("command", "status"),
    [(["true"], 0), (["sh", "-c", "kill -SEGV $$"], 139), (["sh", "-c", "(sleep 0.3; exit 1) & exit 5"], 5)],
)
def test_wait_gives_the_status_as_a_shell_would(lab, command, status):
    job = lab.start(*command, on=None)
    lab.sh("h3", "sojourn", "wait", job, expect=status)
    assert lab.show(job)["exit_code"] == status
    assert job not in [task["job"] for task in lab.ask("h1", "sojourn", "ps")]


def test_a_task_ends_with_its_last_process(lab):
    assert lab.sh("h1", *RUN, "sh", "-c", "setsid sh -c 'sleep 0.5; echo late' & echo early").stdout == "early\nlate\n"


def test_an_interrupt_reaches_the_job(lab):
    client = lab.begin("h1", *RUN, "sh", "-c", "trap 'echo caught; exit 6' INT; echo on; while sleep 0.1; do :; done")
    assert client.stdout.readline() == b"on\n"
    client.send_signal(signal.SIGINT)
    assert client.communicate(timeout=60)[0] == b"caught\n"
    assert client.returncode == 6


def test_a_reader_that_leaves_ends_the_job_as_a_pipe_would(lab):
    assert lab.sh("h1", "sh", "-c", "sojourn run --name chatty -- yes | head -2").stdout == "y\ny\n"
    lab.sh("h1", "sojourn", "wait", "chatty", expect=128 + signal.SIGPIPE)


@pytest.mark.parametrize("sink", ["| head -1", ">/dev/full"])
def test_a_job_that_ignores_a_failed_write_is_not_left_behind(lab, sink):
    lab.sh(
        "h1",
        "sh",
        "-c",
        f"""sojourn run --name deaf -- sh -c 'trap "" PIPE; while sleep 0.01; do echo; done' {sink}""",
        expect=None,
    )
    lab.sh("h1", "sojourn", "wait", "deaf", expect=128 + signal.SIGTERM)


def test_closed_and_joined_streams(lab):
    assert lab.sh("h1", "sh", "-c", "sojourn run -- wc -c <&-; sojourn ps >&-").stdout == "0\n"
    script = "sojourn run -- sh -c 'for i in $(seq 200); do echo $i; echo $i >&2; done' 2>&1"
    assert lab.sh("h1", "sh", "-c", script).stdout.split() == [str(n // 2 + 1) for n in range(400)]


def test_finding_out_what_is_shared_leaves_no_trace(lab):
    (lab.shared / "empty").mkdir()
    assert lab.sh("h1", "sh", "-c", "cd empty; sojourn run -- ls -A").stdout == ""
    before = (lab.shared / "empty").stat().st_ctime_ns
    job = lab.sh("h1", "sh", "-c", "cd empty; sojourn run -d --on h1 -- sleep 600").stdout.strip()
    lab.move(job, "h2", "h3")
    assert (lab.shared / "empty").stat().st_ctime_ns == before
    lab.sh("h1", "sojourn", "cancel", job)


def test_what_a_job_leaves_in_its_tmp_is_kept_for_its_user(lab):
    job = lab.start("sh", "-c", "echo result >/tmp/out", on="h2", user="user1")
    lab.sh("h1", "sojourn", "wait", job)
    path = f"{lab.show(job)['left_in']}/tmp/out"
    assert lab.sh("h2", "cat", path, user="user1").stdout == "result\n"
    lab.sh("h2", "cat", path, user="user2", expect=1)


def test_shared_memory_still_counts_after_a_move(lab):
    program = "import mmap, time; m = mmap.mmap(-1, 30 << 20); m.write(b'x' * len(m)); print('set'); time.sleep(600)"
    job = lab.start("python3", "-uc", program)
    lab.await_output(job, "set")
    lab.move(job, "h2")
    until(lambda: lab.show(job, "h2")["memory_bytes"] > 30 << 20, "its memory to show")
    lab.sh("h1", "sojourn", "cancel", job)


def test_logs_follow_and_keep_the_streams_apart(lab):
    job = lab.start("sh", "-c", "echo a; echo b >&2; until [ -e follow.go ]; do sleep 0.05; done; echo c")
    follower = lab.begin("h3", "sojourn", "logs", "--follow", job)
    assert follower.stdout.readline() == b"a\n"
    lab.move(job, "h2")
    (lab.shared / "follow.go").touch()
    assert follower.communicate(timeout=60) == (b"c\n", b"b\n")


def test_reports_have_the_promised_fields(lab):
    job = lab.start("sleep", "600", user="user1", options=("--name", "nap"))
    move = lab.ask("h3", "migrate", "nap", "h2", user="user1")
    assert move.items() >= {"task": f"{job}.0", "source": "h1", "destination": "h2", "outcome": "moved"}.items()
    assert (move["reasons"], move["mode"]) == ([], "stop")
    assert 0 < move["freeze_seconds"] < move["total_seconds"]
    assert move["bytes_sent"] > 0
    assert move in lab.ask("h2", "sojourn", "moves")
    (task,) = [task for task in lab.ask("h3", "sojourn", "ps") if task["job"] == job]
    expected = {"name": "nap", "user": "user1", "host": "h2", "state": "running", "moves": 1, "exit_code": None}
    assert task.items() >= {**expected, "task": f"{job}.0", "command": ["sleep", "600"]}.items()
    assert task["memory_bytes"] > 0
    assert task["cpu"] >= 0
    host = lab.ask("h3", "sojourn", "hosts")[1]
    assert host.items() >= {"host": "h2", "state": "up", "cpus": len(os.sched_getaffinity(0)), "tasks": 1}.items()
    assert 0 < host["memory_free_bytes"] < host["memory_bytes"]
    assert host["load"] >= host["owner_load"] >= 0
    for command in ("ps", "moves"):
        assert f"{job}.0" in lab.sh("h1", "sojourn", command).stdout
    lab.sh("h1", "sojourn", "cancel", job, user="user1")
    assert lab.show("nap")["exit_code"] == 128 + signal.SIGTERM


def test_a_commands_text_cannot_steer_the_terminal(lab):
    job = lab.start("true", "\x1b[2J\nforged")
    for command in (("ps", "--all"), ("show", job)):
        screen = lab.sh("h1", "sojourn", *command).stdout
        assert "\\x1b[2J\\nforged" in screen
        assert "\x1b" not in screen


def test_a_job_leaves_a_busy_host_and_its_results_arrive_there(fresh):
    for host in ("h1", "h2", "h3"):
        fresh.sh(host, "mkdir", "/srv/own")
    fresh.begin("h3", "sh", "-c", "for i in 1 2 3; do yes >/dev/null & done; wait", as_owner=True)
    until(lambda: fresh.ask("h1", "sojourn", "hosts")[2]["owner_load"] > 2, "the owner's load to show")
    job = fresh.sh("h3", "sh", "-c", "cd /srv/own; sojourn run -d -- touch result").stdout.strip()
    fresh.sh("h3", "sojourn", "wait", job)
    assert fresh.show(job)["host"] != "h3"
    assert [fresh.sh(host, "ls", "-A", "/srv/own").stdout for host in ("h1", "h2", "h3")] == ["", "", "result\n"]


def test_a_working_folder_in_tmp_is_the_hosts_and_the_rest_of_tmp_is_not(lab):
    script = (
        "mkdir /tmp/w; cd /tmp/w; echo in >a; sojourn run -d -- sh -c 'cp a b; echo done; exec sleep 600' /tmp/other"
    )
    started = lab.sh("h2", "sh", "-c", script, user="user1")
    job = started.stdout.strip()
    assert "/tmp/other is not this host's" in started.stderr
    lab.await_output(job, "done")
    assert lab.sh("h2", "cat", "/tmp/w/b").stdout == "in\n"
    lab.sh("h1", "sojourn", "cancel", job)


def test_cancel_kills_what_outstays_the_vacate_time(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, hosts=1, config='[jobs]\nvacate_time = "1s"\n')
    job = lab.start("sh", "-c", "trap 'echo asked' TERM; echo on; while :; do sleep 0.05; done")
    lab.await_output(job, "on")
    lab.sh("h1", "sojourn", "cancel", job)
    lab.sh("h1", "sojourn", "wait", job, expect=128 + signal.SIGKILL)
    assert lab.logs_of(job) == "on\nasked\n"


def test_at_the_output_limit_a_detached_job_waits_until_the_limit_is_raised_and_loses_nothing(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, hosts=2, config=BY_HAND + '[jobs]\noutput_limit = "4M"\n')
    job, expected = lab.start("seq", "2000000"), subprocess.check_output(["seq", "2000000"], text=True)
    until(lambda: [reason["code"] for reason in lab.show(job)["reasons"]] == ["output-full"], "the limit")
    lab.move(job, "h2")
    assert expected.startswith(lab.logs_of(job))
    lab.sh("h2", "sed", "-i", "s/4M/20M/", "/etc/sojourn/sojourn.toml")
    for options in (["--follow"], []):
        read = lab.sh("h1", "sojourn", "logs", *options, job)
        assert (read.stdout, read.stderr) == (expected, "")


def test_another_reader_takes_nothing_from_an_attached_run(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, hosts=1, config='[jobs]\noutput_limit = "4M"\n')
    client = lab.begin("h1", "sojourn", "run", "--name", "flood", "--", "head", "-c", "20M", "/dev/zero")
    until(lambda: lab.show(lab.await_name("flood"))["reasons"], "the limit")
    for _ in range(3):
        lab.sh("h1", "sojourn", "logs", "flood")
    assert client.communicate(timeout=60) == (bytes(20 << 20), b"")


def test_doctor_passes_on_a_working_host_and_names_a_wrong_key(fresh):
    findings = {finding["check"]: finding["state"] for finding in fresh.ask("h1", "sojourn", "doctor")}
    assert findings.items() >= {"criu": "ok", "daemons": "ok", "configuration": "ok"}.items()
    fresh.sh("h2", "sed", "-i", "s/automatic/automtic/", "/etc/sojourn/sojourn.toml")
    message = "/etc/sojourn/sojourn.toml: there is no key balance.automtic. Did you mean balance.automatic?"
    assert message in fresh.sh("h2", "sojourn", "doctor", expect=1).stdout
    assert fresh.sh("h2", "sojourn-migrator", expect=2).stderr == f"sojourn-migrator: {message}\n"


def test_files_are_copied_in_before_the_command_runs(lab):
    script = """
        mkdir -p /tmp/deep/er 'in put/empty'; head -c 3M /dev/urandom >/tmp/deep/er/big; truncate -s 9M /tmp/deep/er/big
        cp /bin/sh 'in put/run'; ln -s run 'in put/link'; : >'in put/nothing'; chmod 640 'in put/nothing'
        look='cd "$1"; find . -printf "%p %y %m %u %l %T@\\n" | sort; sha1sum /tmp/deep/er/big'
        sh -c "$look" - 'in put' >&2
        sojourn run --on h2 --copy-in /tmp/deep/er/big --copy-in 'in put/' -- \
            '/tmp/in put/link' -c "$look" - '/tmp/in put'
    """
    done = lab.sh("h1", "sh", "-ec", script, user="user1")
    assert done.stdout == done.stderr.partition("sojourn: ")[0]  # `run` adds that the files are left in /tmp
    assert done.stdout.count("\n") == 6


def test_only_what_the_caller_may_read_is_copied_in(lab):
    assert (
        "Permission denied"
        in lab.sh("h1", "sojourn", "run", "--copy-in", "/etc/shadow", "true", user="user1", expect=125).stderr
    )


def test_cpu_time_is_accounted_across_moves(lab):
    burn = """if True:
        import sys, time
        for _ in sys.stdin:
            end = time.process_time() + 0.5
            while time.process_time() < end: pass
            print(flush=True)
    """
    client = lab.begin(
        "h1", "sojourn", "run", "--on", "h1", "--name", "burn", "--", "python3", "-c", burn, stdin=-1, bufsize=0
    )
    for host in ("h2", "h3", None):
        client.stdin.write(b"\n")
        client.stdout.readline()
        lab.move("burn", *filter(None, [host]))
    client.communicate(timeout=60)
    assert 1.5 <= lab.show("burn")["cpu_seconds"] < 2.5


def test_bash_completes_commands_jobs_and_hosts(lab):
    names = ("completed", "completed$(reboot)")
    jobs = [lab.start("sleep", "600", user="user2", options=("--name", name)) for name in names]

    def offers(program, *words, user="user2"):
        script = f'eval "$(_{program.upper()}_COMPLETE=bash_source {program})"; COMP_WORDS=({program} "$@")'
        script += f'; COMP_CWORD=$#; _{program}_completion {program}; echo "${{COMPREPLY[@]}}"'
        return lab.sh("h2", "bash", "-c", script, "bash", *words, user=user).stdout.split()

    assert offers("sojourn", "signal", "hu") == ["HUP"]
    assert offers("sojourn", "ch") == ["checkpoint"]
    assert offers("sojourn", "logs", "compl") == offers("migrate", "compl") == ["completed"]
    assert offers("sojourn", "logs", "compl", user="user1") == []
    assert offers("migrate", "completed", "h") == ["h1", "h2", "h3"]
    for job in jobs:
        lab.sh("h1", "sojourn", "cancel", job)
