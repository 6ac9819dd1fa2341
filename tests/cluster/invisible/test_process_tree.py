"""The shape of the tree of processes."""

import pytest

from tests.cluster.invisible.harness import CASES, WAYS, Task, assert_unnoticed, programs
from tests.cluster.test_plain_processes import Plain

CAUSES = (
    "CLONE_SYSVSEM",
    "leader has gone over to another",
    "cannot give it its parent back",
    "zombie from another session",
    "real-time signal",
    "debugger attached to one of its threads",
)


@pytest.mark.parametrize("way", WAYS)
def test_it_is_carried(lab, way):
    assert_unnoticed(lab, programs("tree"), way)


def test_each_shape_that_cannot_be_restored_is_named_before_any_freeze(lab):
    task = Task(lab, [CASES / "tree_refused" / "many.c"])
    for arguments in (("h2", "--check"), ("h2",)):
        said = [
            reason["message"] for reason in task.migrate(*arguments, expect=3)["reasons"] if reason["code"] == "family"
        ]
        assert [cause for cause in CAUSES if not any(cause in message for message in said)] == []
    task.finish()


def test_a_child_that_is_to_be_signalled_at_the_end_of_a_later_thread_keeps_the_task_in_place(lab):
    task = Task(lab, [CASES / "tree_refused" / "death_signal.c"])
    (reason,) = task.migrate("h2", expect=3)["reasons"]
    assert reason["code"] == "family"
    assert "PR_SET_PDEATHSIG" in reason["message"]
    task.finish()


def test_a_namespace_that_root_has_made_for_its_children_keeps_the_task_in_place(lab):
    program = "import ctypes, signal; ctypes.CDLL(None).unshare(0x20000000); print('set', flush=True); signal.pause()"
    job = lab.start("python3", "-c", program)
    lab.await_output(job, "set")
    reasons = lab.ask("h1", "migrate", "--check", job, "h2", expect=3)["reasons"]
    assert any("pid namespace for its children" in reason["message"] for reason in reasons)
    lab.sh("h1", "sojourn", "cancel", "--now", job)


def test_a_plain_process_keeps_the_daemon_that_it_has_adopted(lab):
    program = """
        import subprocess
        ctypes.CDLL(None).prctl(36, 1)
        subprocess.run(["setsid", "sh", "-c", f"(until [ -e {sys.argv[1]}.go ]; do sleep 0.1; done; exit 9) &"])
        pause()
        print(os.waitstatus_to_exitcode(os.wait()[1]), "end")
    """
    plain = Plain(lab, program)
    task = lab.ask("h1", "migrate", plain.pid, "h2", user="user1")["task"]
    lab.move(task, "h3", user="user1")
    assert plain.finish() == ("9 end\n", 137)
    lab.sh("h1", "sojourn", "wait", task)
