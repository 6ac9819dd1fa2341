"""What a host builds its pods with."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sojourn.config.schema import Config
from sojourn_migrator.criu.installation import CriuInstallation
from sojourn_migrator.network.hosts_file import HostsFiles
from sojourn_migrator.network.overlay import Overlay


@dataclass(frozen=True)
class PodEnvironment:
    """The folder in which a host keeps its pods, and the configuration, CRIU and network that they use."""

    folder: Path
    current_config: Callable[[], Config]  # The configuration can be reloaded.
    criu: CriuInstallation
    overlay: Overlay
    hosts_files: HostsFiles

    @property
    def config(self) -> Config:
        return self.current_config()
