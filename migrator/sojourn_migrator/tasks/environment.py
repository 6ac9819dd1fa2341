"""What a host builds its pods with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from sojourn.config.schema import Config
from sojourn_migrator.criu.installation import CriuInstallation
from sojourn_migrator.host_writes.shared_search import SharedSearches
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
    searches: SharedSearches = field(default_factory=SharedSearches)

    @property
    def config(self) -> Config:
        return self.current_config()
