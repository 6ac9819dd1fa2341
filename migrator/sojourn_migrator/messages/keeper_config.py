"""The configuration that a migrator passes to a new keeper on its standard input."""

from sojourn.model.record import Record
from sojourn.model.tasks import TaskSpec
from sojourn_migrator.criu.installation import CriuInstallation
from sojourn_migrator.linux.process_identity import ProcessIdentity
from sojourn_migrator.messages.file_view import FileView
from sojourn_migrator.messages.own_folders import OwnImage


class KeeperConfig(Record, frozen=True):
    """A migrator sends this to a keeper that it starts, to describe the task and the pod to build.

    The keeper answers on its standard output, with `ready` or with the reason why it could not start.
    """

    spec: TaskSpec
    folder: str  # the pod's folder on the host
    cgroup: str  # the cgroup of the task's processes
    keeper_cgroup: str
    network_fd: int  # a descriptor of the pod's network namespace, which is sent along
    link: str  # the name of the host's end of the pod's veth pair
    criu: CriuInstallation
    output_limit_bytes: int
    hosts_file: str  # the file that the pod sees as /etc/hosts
    plain_process: ProcessIdentity | None = None  # set if the keeper holds a plain process, and so builds no pod
    blocked_devices: tuple[str, ...] = ()  # the device files of the GPUs that were not given to the task
    own_image: OwnImage | None = None  # set if the task's own folders are on an image, whose file exists already
    own_limit_bytes: int = 0  # this host's files.size_limit
    view: FileView | None = None  # what the paths in the pod are to lead to
    searched_points: tuple[bytes, ...] = ()  # the mounts for which the migrator sends `WatchEntries`
    vacate_seconds: float = 0.0  # this host's jobs.vacate_time
