"""The check of `sojourn doctor` that this host can give a task its own folders."""

import os
import tempfile
from pathlib import Path

from sojourn.config.paths import STATE_FOLDER
from sojourn.errors import SojournError, explain
from sojourn.system import loop_numbers
from sojourn.text import MIB
from sojourn_migrator.linux import syscalls
from sojourn_migrator.messages import keeper
from sojourn_migrator.own_folders import image
from sojourn_migrator.own_folders.loop_device import LoopDevice

_SIZE_BYTES = 64 * MIB


def check_own_folders() -> str:
    """Make and mount a small image where the pods are. Return a sentence, or raise an error that has the remedy."""
    if not os.path.exists(loop_numbers.CONTROL_FILE):
        problem = f"There is no {loop_numbers.CONTROL_FILE}, and each task needs a loop device for its own folders."
        raise SojournError(f"{problem} Run `modprobe loop`, or let this container use loop devices.")
    try:
        with tempfile.TemporaryDirectory(prefix="doctor-", dir=STATE_FOLDER) as folder:
            image.create(Path(folder), image.empty(_SIZE_BYTES))
            path = Path(folder, keeper.OWN_IMAGE)
            with syscalls.closing_fd(os.open(path, os.O_WRONLY)) as fd:
                syscalls.punch_hole(fd, _SIZE_BYTES - MIB, MIB)
            os.close(LoopDevice(path).mount())
    except OSError as error:
        problem = f"An image for a task's own folders could not be made and mounted: {explain(error)}."
        raise SojournError(f"{problem} The kernel needs ext4, and {STATE_FOLDER} needs sparse files.") from None
    finally:
        loop_numbers.remove_unused()
    return "Tasks can have their own folders on loop devices."
