"""The configuration that a migrator passes to a new keeper on its standard input."""

from sojourn.model.record import Record
from sojourn.model.tasks import TaskSpec
from sojourn_migrator.criu.installation import CriuInstallation
from sojourn_migrator.linux.process_identity import ProcessIdentity


class KeeperConfig(Record, frozen=True):
    """What a keeper is started with."""

    spec: TaskSpec
    folder: str
    cgroup: str
    keeper_cgroup: str
    network_fd: int
    link: str
    criu: CriuInstallation
    output_limit_bytes: int
    names_file: str
    plain_process: ProcessIdentity | None = None
    barred_devices: tuple[str, ...] = ()  # GPUs that are not the task's
