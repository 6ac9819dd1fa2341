"""A task's own terminals, what ended processes and deleted files leave behind, and what CRIU cannot save."""

import pytest

from tests.cluster.invisible.harness import WAYS, Task, assert_unnoticed, programs

REFUSALS = {
    "long_vfork": ("family", "as between vfork and exec"),
    "shared_folder": ("family", "shares its working folder"),
    "shared_descriptors": ("family", "shares its table of descriptors"),
    "silent_child": ("family", "without a SIGCHLD"),
    "ended_thread": ("kernel-object", "describes a thread or descriptor that is gone"),
    "memfd_program": ("kernel-object", "started from a memfd"),
    "open_link": ("kernel-object", "a symbolic link outside its own folders"),
    "other_name": ("file-unlinked", "lives on under another"),
    "replaced_folder": ("file-unlinked", "has been replaced by a file or a link"),
    "left_terminal": ("terminal", "has since left"),
}


@pytest.mark.parametrize("way", WAYS)
def test_it_is_carried(lab, way):
    assert_unnoticed(lab, programs("terminals") + programs("remains"), way)


def test_each_is_refused_by_its_cause_before_any_freeze(lab):
    """The cases share a task, since each check waits to see whether such a state lasts."""
    task = Task(lab, programs("unsupported"))
    assert {folder.name for folder in task.folders} == REFUSALS.keys()
    for arguments in (("h2", "--check"), ("h2",)):
        reasons = task.migrate(*arguments, expect=3)["reasons"]
        for case, (code, words) in REFUSALS.items():
            assert any(reason["code"] == code and words in reason["message"] for reason in reasons), (case, reasons)
    lab.sh("h1", "sojourn", "checkpoint", task.job, user=task.user, expect=3)
    task.finish()
