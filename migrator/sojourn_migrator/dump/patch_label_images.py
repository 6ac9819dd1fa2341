"""Removes the SELinux labels from CRIU's images of threads, so that a restored task gets its new keeper's label.

CRIU refuses an image with a label on a host without SELinux. On a host with it, CRIU sets the label by a dynamic
transition, which Debian's policy does not allow. Pre-flight has checked that every process has the keeper's type.
"""

from pathlib import Path

from sojourn_migrator.criu import image
from sojourn_migrator.criu.installation import CriuInstallation
from sojourn_migrator.linux import selinux


def patch(folder: Path, criu: CriuInstallation) -> None:
    for path in folder.glob("core-*.img") if selinux.is_enabled() else ():
        saved = path.read_bytes()
        core = criu.module("images.core_pb2").core_entry.FromString(next(image.records(saved)))
        if core.thread_core.creds.HasField("lsm_profile"):
            core.thread_core.creds.ClearField("lsm_profile")
            core.thread_core.creds.ClearField("lsm_sockcreate")
            path.write_bytes(image.with_records(saved, [core.SerializeToString()]))
