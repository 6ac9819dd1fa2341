"""The state of descriptors other than sockets."""

import pytest

from tests.cluster.invisible.harness import CASES, WAYS, Task, assert_refused, assert_unnoticed, programs

REFUSED = CASES / "descriptors_refused"


@pytest.mark.parametrize("way", WAYS)
def test_it_is_carried(lab, way):
    assert_unnoticed(lab, programs("descriptors"), way)


@pytest.mark.parametrize(
    ("case", "code", "words"), [("leases", "lease", "lease on /tmp/own"), ("dnotify", "kernel-object", "dnotify")]
)
def test_a_refusal_opens_nothing_that_would_signal_the_task(lab, case, code, words):
    assert_refused(lab, REFUSED / f"{case}.py", code, words)


def test_the_look_names_all_that_criu_would_fail_on(lab):
    task = Task(lab, [REFUSED / "unsavable.py"])
    said = " ".join(reason["message"] for reason in task.migrate("h2", "--check", expect=3)["reasons"])
    causes = ("pipes open to read", "packet mode", "O_PATH", "outside the task", "pidfd of a thread", "an epoll set")
    assert [cause for cause in causes if cause not in said] == []
    task.finish()
