"""A process is refused if a newer kernel shows state for it that Sojourn does not know."""

import os
from pathlib import Path

import pytest

from sojourn_migrator.inspection.isolation import HOST
from sojourn_migrator.refusal import Refusal
from sojourn_migrator.supplements.attributes.memory_areas import MemoryAreas
from sojourn_migrator.supplements.attributes.status_checks import StatusChecks
from sojourn_migrator.supplements.base import StoppedTask, TaskProcesses


def test_an_unknown_status_field_is_refused():
    task = TaskProcesses([os.getpid()], None, os.getpid(), HOST)
    StatusChecks().inspect(task)
    task.statuses[os.getpid()]["Novelty"] = "on"
    with pytest.raises(Refusal) as refusal:
        StatusChecks().inspect(task)
    assert "has Novelty on in its status" in refusal.value.reasons[0].message


def test_an_unknown_flag_of_a_memory_area_is_refused(tmp_path):
    task = StoppedTask([os.getpid()], None, os.getpid(), HOST, None, None, None, tmp_path, -1)
    MemoryAreas().patch(task, [])
    smaps = Path("/proc/self/smaps").read_text()
    (tmp_path / f"smaps-{os.getpid()}").write_text(smaps.replace("VmFlags: rd ", "VmFlags: rd zz ", 1))
    with pytest.raises(Refusal) as refusal:
        MemoryAreas().patch(task, [])
    assert "the flag “zz”" in refusal.value.reasons[0].message
