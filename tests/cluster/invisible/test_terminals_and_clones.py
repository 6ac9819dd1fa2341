"""A task's own terminals, what ended processes and deleted files leave behind, and processes that CRIU cannot save."""

import pytest

from tests.cluster.invisible.harness import CASES, WAYS, assert_refused, assert_unnoticed, programs


@pytest.mark.parametrize("way", WAYS)
def test_it_is_carried(lab, way):
    assert_unnoticed(lab, programs("terminals") + programs("remains"), way)


@pytest.mark.parametrize(
    ("case", "code", "words"),
    [
        ("long_vfork.c", "family", "as between vfork and exec"),
        ("shared_folder.c", "family", "shares its working folder"),
        ("shared_descriptors.c", "family", "shares its table of descriptors"),
        ("silent_child.c", "family", "without a SIGCHLD"),
        ("ended_thread.c", "kernel-object", "describes a thread or descriptor that is gone"),
        ("memfd_program.py", "kernel-object", "started from a memfd"),
        ("left_terminal.py", "terminal", "has since left"),
    ],
)
def test_it_is_refused(lab, case, code, words):
    assert_refused(lab, CASES / "unsupported" / case, code, words)
