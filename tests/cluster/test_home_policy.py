"""What the pool does about tasks' homes. Only h1 has the user's home folder, unless a test says otherwise."""

import json
import secrets

from tests.cluster.lab import until
from tests.cluster.sharing import await_host, await_task, configure, why
from tests.cluster.test_sleep_and_shutdown import MANAGER, stations  # noqa: F401

# It notes each step in the shared folder, and saves a file in its home folder whenever `save` exists there.
WRITER = """if True:
    import os, sys, time
    control, saved = sys.argv[1], 0
    while not os.path.exists(f"{control}/stop"):
        if os.path.exists(f"{control}/save"):
            with open(os.path.expanduser(f"~user1/{os.path.basename(control)}"), "a") as file:
                print(saved := saved + 1, file=file, flush=True)
                os.fsync(file.fileno())
        else:
            time.sleep(0.05)
    print(saved)
"""


class Writer:
    """A task that only sleeps, until it is told to do nothing but write to its home."""

    def __init__(self, lab, on, home="h1"):
        self._lab, self._home, self._control = lab, home, lab.shared / f"writer-{secrets.token_hex(4)}"
        self._control.mkdir()
        self._control.chmod(0o755)
        self.job = lab.start("python3", "-c", WRITER, str(self._control), on=on, user="user1", options=("--home", home))
        self.task = f"{self.job}.0"

    def saved(self):
        return self._lab.sh(self._home, "cat", f"/home/user1/{self._control.name}", expect=None).stdout.split()

    def write(self):
        (self._control / "save").touch()
        until(self.saved, "the first line to reach the home")

    def finish(self):
        (self._control / "stop").touch()
        self._lab.sh("h1", "sojourn", "wait", self.job)
        assert self.saved() == [str(number + 1) for number in range(int(self._lab.logs_of(self.job)))]


def test_a_host_without_fuse_takes_only_its_own_tasks(fresh):
    lab = fresh
    lab.sh("h3", "rm", "/dev/fuse")
    await_host(lab, "h3", mounts_homes=False)
    (finding,) = (one for one in lab.ask("h3", "sojourn", "doctor", expect=None) if one["check"] == "home-files")
    assert (finding["state"], "/dev/fuse" in finding["message"]) == ("note", True)
    assert "takes only tasks whose home it is" in why(lab, "h3")
    assert lab.sh("h3", "sojourn", "run", "--on", "h3", "--", "echo", "mine", user="user1").stdout == "mine\n"

    for action in ("kill", "start"):  # A new balancer has heard from no host yet.
        lab.daemon("h1", "balancer", action)
    refused = lab.sh("h1", "sojourn", "run", "--on", "h3", "--", "true", user="user1", expect=None)
    assert (bool(refused.returncode), "h3 cannot mount the files of the job's home" in refused.stderr) == (True, True)

    job = lab.start("sleep", "600", on=None, user="user1", options=("-n", "6"))
    assert {task["host"] for task in lab.show(job)["tasks"]} == {"h1", "h2"}
    lab.sh("h1", "sojourn", "drain", "h2")
    assert {task["host"] for task in lab.show(job)["tasks"]} == {"h1"}
    rows = lab.ask("h1", "sojourn", "why", f"{job}.0")["candidates"]
    assert "cannot mount" in next(row["obstacle"] for row in rows if row["host"] == "h3")


def test_a_task_that_mostly_writes_to_its_home_goes_there_and_yields_to_a_drain(fresh):
    lab = fresh
    configure(lab, "", base="")
    writer = Writer(lab, on="h2")
    writer.write()
    await_task(lab, writer.job, host="h1", state="running")
    until(lambda: "It stays on h1: it mostly does I/O" in why(lab, writer.job), "why to name the I/O")
    assert "it waits for its home's files" in why(lab, writer.job)

    assert (
        f"h1 must stay on, as it is the home of 1 task. {writer.task}" in lab.sh("h1", "sojourn", "drain", "h1").stdout
    )
    assert lab.show(writer.job)["host"] != "h1"
    lab.sh("h1", "sojourn", "undrain", "h1")
    await_task(lab, writer.job, host="h1", state="running")
    assert lab.show(writer.job)["moves"] == 3
    writer.finish()


def test_the_wait_for_a_silent_home_is_named_with_and_without_a_balancer(fresh):
    lab = fresh
    for home in ("h3", "h1"):  # The balancer runs on h1.
        writer = Writer(lab, on="h2", home=home)
        writer.write()
        lab.cut(home)

        def waits():
            return [(one["waiter"], one["awaited"]) for one in lab.ask("h2", "sojourn", "status")["waits"]]

        until(lambda wait=(f"{writer.task} on h2", f"the home {home}"): wait in waits(), "status to name the wait")
        assert f"{home}, which is silent" in lab.sh("h2", "sojourn", "show", writer.job).stdout
        shown = lab.show(writer.job, "h2")
        assert (shown["home"], [reason["code"] for reason in shown["reasons"]]) == (home, ["home-silent"])
        assert home in " ".join(lab.ask("h2", "sojourn", "why", writer.job)["sentences"])
        if home == "h3":
            assert "waits for its silent home, h3" in lab.sh("h1", "sojourn", "drain", "h2", expect=3).stderr
            lab.sh("h1", "sojourn", "undrain", "h2")
            assert lab.show(writer.job)["history"] == []
        lab.heal(home)
        await_host(lab, home, state="up")
        writer.finish()


def test_a_task_that_wrote_on_its_host_is_refused_once_and_is_restored_only_there(fresh):
    lab = fresh
    job = lab.start("sh", "-c", "echo mine >/etc/left-here; echo written; exec tail -f /dev/null", on="h2")
    lab.await_output(job, "written")
    assert f"{job}.0 is checkpointed" in lab.sh("h1", "sojourn", "drain", "h2").stderr
    assert "/etc/left-here" in why(lab, job)
    lab.sh("h1", "sojourn", "undrain", "h2")
    await_task(lab, job, host="h2", state="running")
    refusals = [move for move in lab.show(job)["history"] if move["destination"] != "h2"]
    assert [[reason["code"] for reason in move["reasons"]] for move in refusals] == [["wrote-on-host"]]
    assert "/etc/left-here" in lab.sh("h1", "migrate", job, "h1", expect=3).stderr


def test_a_home_neither_sleeps_nor_leaves_while_a_task_elsewhere_may_need_it(fresh, stations):  # noqa: F811
    lab = fresh

    def reasons():
        answer = lab.sh("h3", "busctl", "--json=short", "call", *MANAGER, "ListInhibitors").stdout
        return " ".join(reason for what, _, reason, *_ in json.loads(answer)["data"][0] if what == "idle")

    stations["h3"].await_locks()
    writer = Writer(lab, on="h2", home="h3")
    until(lambda: writer.task in reasons(), "h3 to be kept awake")
    writer.write()
    until(lambda: f"{writer.task} has used its files" in reasons(), "the reason to change")
    assert f"h3 is the home of {writer.task}" in lab.sh("h3", "sojourn", "leave", expect=3).stderr
    await_host(lab, "h3", state="up")
    writer.finish()
    stations["h3"].await_locks()
