"""An ended job's status, output and files outlive its host, no reader drops output, and a kill for memory is named."""

import os
import re
import signal
import subprocess

from tests.cluster.lab import BY_HAND, until

SCRIPT = "seq 300000; echo failed >&2; mkdir /tmp/out; seq 1000 >/tmp/out/result; exit 7"


def assert_results(lab, job, via):
    logs = lab.sh(via, "sojourn", "logs", job, user="user1")
    assert (logs.stdout, logs.stderr) == (subprocess.check_output(["seq", "300000"], text=True), "failed\n")
    lab.sh(via, "sojourn", "wait", job, user="user1", expect=7)
    lab.sh(via, "sojourn", "cp", f"{job}:/tmp/out/result", f"result-{job}", user="user1")
    assert (lab.shared / f"result-{job}").read_text().split() == [str(number + 1) for number in range(1000)]
    (lab.shared / f"result-{job}").unlink()


def test_the_results_are_there_while_the_last_host_is_off_and_once_it_is_forgotten(fresh):
    job = fresh.start("sh", "-c", SCRIPT, on="h2", user="user1")
    fresh.sh("h1", "sojourn", "wait", job, expect=7)
    fresh.crash("h2")
    assert_results(fresh, job, "h1")
    assert fresh.show(job)["copy_host"] == "h3"
    fresh.sh("h1", "sojourn", "logs", job, user="user2", expect=3)
    fresh.daemon("h3", "migrator", "kill"), fresh.daemon("h3", "migrator", "start")
    fresh.sh("h1", "sojourn", "forget", "h2")
    assert_results(fresh, job, "h3")


def test_the_results_are_there_while_the_balancers_host_is_off_too(fresh):
    job = fresh.start("sh", "-c", SCRIPT, on="h1", user="user1")
    fresh.sh("h1", "sojourn", "wait", job, expect=7)
    fresh.crash("h1")
    assert_results(fresh, job, "h3")


def test_wait_gives_the_copy_its_time_even_if_the_job_has_ended_already(fresh):
    job = fresh.start("sh", "-c", "until [ -e gate ]; do sleep 0.05; done", on="h2")
    os.kill(fresh.daemon_pid("h3", "migrator"), signal.SIGSTOP)  # The first try then takes 2 s.
    (fresh.shared / "gate").touch()
    until(lambda: fresh.show(job)["ended_at"], "its end")
    fresh.sh("h1", "sojourn", "wait", job)
    assert "h3 took no copy of the results" in fresh.log_of("h2", "migrator") or fresh.show(job)["copy_host"] == "h1"


def test_a_task_whose_folder_a_power_cut_has_lost_has_empty_results(fresh):
    job = fresh.start("sleep", "999", on="h2")
    fresh.daemon("h2", "migrator", "kill")
    fresh.sh("h2", "sh", "-ec", f"mv /var/lib/sojourn/migrator/pods/{job}* /var/lib/sojourn/lost")
    fresh.crash("h2")
    fresh.boot("h2")
    until(lambda: fresh.show(job)["copy_host"], "the copy")
    assert (fresh.show(job)["state"], fresh.logs_of(job)) == ("lost", "")


def test_a_host_that_was_alone_copies_the_results_later(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, hosts=2)
    lab.crash("h2")
    lab.sh("h1", "sojourn", "wait", job := lab.start("echo", "done"))
    lab.boot("h2")
    until(lambda: lab.show(job)["copy_host"] == "h2", "the copy")


def test_a_detached_jobs_output_passes_a_gibibyte_and_is_whole_however_often_it_is_read(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, hosts=1)
    disk = lab.shared / "pods"
    disk.mkdir()
    lab.sh("h1", "mount", "--bind", str(disk), "/var/lib/sojourn/migrator/pods")
    job = lab.start("head", "-c", "1100M", "/dev/zero")
    lab.sh("h1", "sojourn", "wait", job)
    for _ in range(2):
        assert lab.sh("h1", "sh", "-c", f"sojourn logs {job} | wc -c").stdout == f"{1100 << 20}\n"


def test_output_stops_at_the_disks_reserve_and_goes_on_once_there_is_room(own_lab, tmp_path):
    lab, pods = own_lab.open(tmp_path, hosts=1, config=BY_HAND), "/var/lib/sojourn/migrator/pods"
    lab.sh(
        "h1", "sh", "-ec", f"mount -t tmpfs -o size=200m,mode=700 small {pods}; head -c 100M /dev/zero >{pods}/.other"
    )
    job = lab.start("head", "-c", "120M", "/dev/zero")
    assert "reserve" in until(lambda: lab.show(job)["reasons"], "the reserve")[0]["message"]
    assert 5 << 20 < int(lab.sh("h1", "df", "-B1", "--output=avail", pods).stdout.split()[1]) <= 10 << 20
    lab.sh("h1", "rm", f"{pods}/.other")
    assert lab.sh("h1", "sh", "-c", f"sojourn logs --follow {job} | wc -c").stdout == f"{120 << 20}\n"


def test_a_kill_by_the_memory_limit_is_named_with_the_peak(lab):
    command = "--name", "greedy", "--memory", "48M", "--", "python3", "-c", "data = bytearray(b'x') * (200 << 20)"
    said = r"It was killed for passing its --memory of 48(.0)? MiB. Its peak was 4[78](.\d)? MiB."
    assert re.search(said, lab.sh("h1", "sojourn", "run", *command, expect=137).stderr)
    assert re.search(said, lab.sh("h1", "sojourn", "wait", "greedy", expect=137).stderr)
    assert re.search(said, lab.sh("h1", "sojourn", "show", "greedy").stdout)
    assert lab.show("greedy")["events"][-1]["kind"] == "killed"
    assert lab.sh("h1", "sojourn", "run", "--memory", "48M", "sh", "-c", "kill -9 $$", expect=137).stderr == ""


def test_run_repeats_only_the_output_since_the_checkpoint_when_an_ended_task_goes_back(fresh):
    script = 'n=${SOJOURN_TASK#*.}; echo "early $n"; until [ -e "go$n" ]; do sleep .05; done; echo "late $n"'
    options = "--name", "pair", "-n", "2", "--restart", "--on", "h2"
    client = fresh.begin("h1", "sojourn", "run", *options, "--", "sh", "-c", script, user="user1", text=True)
    early = sorted(client.stdout.readline() for _ in range(2))
    fresh.sh("h1", "sojourn", "checkpoint", "pair", user="user1")
    (fresh.shared / "go0").touch()
    job = fresh.show("pair")["job"]
    fresh.sh("h1", "sojourn", "wait", f"{job}.0")
    assert (early, client.stdout.readline()) == (["early 0\n", "early 1\n"], "late 0\n")
    fresh.crash("h2"), fresh.boot("h2")
    until(lambda: all(task["restores"] for task in fresh.show(job)["tasks"]), "the job to go back", 120)
    (fresh.shared / "go1").touch()
    assert (sorted(client.stdout), client.wait()) == (["late 0\n", "late 1\n"], 0)
