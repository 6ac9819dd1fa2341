"""A power cut can damage the list of dumped processes in a pod's folder."""

import pytest

from sojourn.config.schema import Config
from sojourn_migrator.linux.process_identity import ProcessIdentity
from sojourn_migrator.messages.keeper import PLAIN_PROCESSES_FILE
from sojourn_migrator.tasks.environment import PodEnvironment
from sojourn_migrator.tasks.plain_process import PlainProcess


@pytest.mark.parametrize("left", [b"", bytes(64), b'[{"pid":'])
def test_a_move_can_be_cleaned_up_after_without_its_list_of_processes(tmp_path, left):
    environment = PodEnvironment(tmp_path, Config, None, None, None)
    handle = PlainProcess(environment, "k3f9.0-00000000", ProcessIdentity(4321, 1, "user.slice"))
    handle.folder.mkdir()
    (handle.folder / PLAIN_PROCESSES_FILE).write_bytes(left)
    handle.kill_dumped()
