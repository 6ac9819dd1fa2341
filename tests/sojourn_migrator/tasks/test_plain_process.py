"""What a pod's folder may hold after a power cut."""

import pytest

from sojourn.config.schema import Config
from sojourn_migrator.linux.process_identity import ProcessIdentity
from sojourn_migrator.messages.keeper import PLAIN_PROCESSES_FILE
from sojourn_migrator.tasks.environment import PodEnvironment
from sojourn_migrator.tasks.plain_process import PlainProcess


@pytest.mark.parametrize("left", [b"", bytes(64), b'[{"pid":'])
def test_a_move_can_be_cleaned_up_after_without_its_list_of_processes(tmp_path, left):
    pod = PlainProcess(
        PodEnvironment(tmp_path, Config, None, None, None), "k3f9.0-00000000", ProcessIdentity(4321, 1, "user.slice")
    )
    pod.folder.mkdir()
    (pod.folder / PLAIN_PROCESSES_FILE).write_bytes(left)
    pod.kill_dumped()
