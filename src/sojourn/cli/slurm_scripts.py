"""Notices that a command is a Slurm script, whose #SBATCH lines only `sbatch` reads."""

import os
import re
import shutil
from contextlib import suppress

from sojourn.text import KIB

SBATCH_ADVICE = "The `sbatch` in the folder that `sojourn slurm path` prints reads them."
_INTERPRETER = re.compile(r"(ba|da|k|z|t?c)?sh|python[0-9.]*|perl|ruby|julia|Rscript")
_HEAD_BYTES = 64 * KIB


def slurm_script_in(command: tuple[str, ...]) -> str | None:
    """Return the script that the command runs, directly or through an interpreter, if that has an #SBATCH line."""
    script = command[0]
    path = shutil.which(script) or script
    if _INTERPRETER.fullmatch(os.path.basename(script)):
        script = path = next((word for word in command[1:] if not word.startswith("-")), "")
    if os.path.isfile(path):  # Opening a pipe could wait for ever, and reading one would take the job's input.
        with suppress(OSError), open(path, "rb") as file:
            if b"\0" not in (head := file.read(_HEAD_BYTES)) and re.search(rb"(?m)^#SBATCH\s", head):
                return script
    return None
