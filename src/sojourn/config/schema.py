"""The tables and keys of the configuration file, and their validation. docs/configuration.md describes each key."""

import ipaddress
import os
import re
import socket
from collections import Counter
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import permutations
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, field

from sojourn.config import hours, paths, tomlfile
from sojourn.errors import ErrorKind, SojournError
from sojourn.model.hosts import HostSettings
from sojourn.model.limits import MAX_GPUS
from sojourn.model.moves import MoveMode
from sojourn.model.record import HOST_PATTERN, KEY_PATTERN
from sojourn.policy.eviction import ATTEMPT_SECONDS, START_SECONDS
from sojourn.text import GIB, MIB, parse_duration, parse_size

FORMAT_VERSION = 1
DEFAULT_MEMORY_RESERVE_BYTES = 128 * MIB
MAX_MOVES = 16
MAX_NAMED_FOLDERS = 16
MAX_WEIGHTS = 256
HTTP_PORT, FEED_PORT = 7420, 7421
# The time that guaranteed access needs in addition to the vacate time.
ACCESS_MARGIN_SECONDS = START_SECONDS + ATTEMPT_SECONDS


class Duration(float):
    """A number of seconds, which the file gives like `10m`."""


class Size(int):
    """A number of bytes, which the file gives like `2GiB`."""


class Section(Struct, frozen=True):
    """The base class of the file's tables. A field's name is its key in the file."""


class BalanceSection(Section, frozen=True):
    """The [balance] table, which says whether the balancer moves tasks, and how many at once."""

    automatic: bool = True
    dry_run: bool = False
    # If neither is set, the policy's defaults apply, under which more small tasks may leave a host at once.
    moves_per_host: int | None = None
    moves_per_link: int | None = None
    max_freeze: Duration = Duration(0.5)  # The freeze budget of a move that is made for balance alone.

    def __post_init__(self) -> None:
        if not all(limit is None or 1 <= limit <= MAX_MOVES for limit in (self.moves_per_host, self.moves_per_link)):
            raise ValueError(f"moves_per_host and moves_per_link must be from 1 to {MAX_MOVES}")
        if self.max_freeze <= 0:
            raise ValueError("max_freeze must be more than 0")


class EtcdSection(Section, frozen=True):
    """The [balancer.etcd] table, which says how balancers reach the etcd servers that hold their store."""

    endpoints: str | tuple[str, ...] = "http://127.0.0.1:2379"
    prefix: str = "/sojourn"
    secret_file: str = "/etc/sojourn/store.secret"
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    user: str | None = None
    password_file: str | None = None

    @property
    def key_prefix(self) -> str:
        return f"{self.prefix.rstrip('/')}/"

    @property
    def urls(self) -> list[str]:
        return self.endpoints.replace(",", " ").split() if isinstance(self.endpoints, str) else list(self.endpoints)

    @property
    def servers(self) -> list[tuple[str, str, int]]:
        """Return the scheme, host and port of each endpoint."""
        found = []
        for url in self.urls:
            match = re.fullmatch(r"(?:(https?)://)?([\w.-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?/?", url.strip().lower())
            if not match or not 0 < int(match[3] or 1) < 65536:
                raise ValueError(f"endpoints has {url!r}, which is not like https://lab-01:2379")
            scheme = match[1] or ("https" if self.ca_file else "http")
            found.append((scheme, match[2].strip("[]"), int(match[3] or 2379)))
        return found

    def __post_init__(self) -> None:
        if not 1 <= len(self.servers) <= 9:
            raise ValueError("endpoints must list from 1 to 9 servers")
        if not re.fullmatch(r"[\w./-]{1,100}", self.prefix):
            raise ValueError("prefix must be a path like /sojourn")
        if (self.cert_file is None) != (self.key_file is None):
            raise ValueError("cert_file and key_file go together")
        if bool(self.user) != bool(self.password_file):
            raise ValueError("user and password_file go together")


class BalancerSection(Section, frozen=True):
    """The [balancer] table, which says where the balancer stores its state."""

    store: Literal["sqlite", "etcd"] = "sqlite"
    etcd: EtcdSection = EtcdSection()


class FeedsSection(Section, frozen=True):
    """The [feeds] table, which says where the feeds listen and who may read them."""

    http: str | int | bool = f"127.0.0.1:{HTTP_PORT}"
    zeromq: str | int | bool = f"127.0.0.1:{FEED_PORT}"
    token_file: str | None = None
    keys: tuple[str, ...] = ()

    @property
    def http_address(self) -> tuple[str, int] | None:
        return _listen_address("http", self.http, HTTP_PORT)

    @property
    def zeromq_address(self) -> tuple[str, int] | None:
        return _listen_address("zeromq", self.zeromq, FEED_PORT)

    def __post_init__(self) -> None:
        feeds = ("http", self.http_address, "token_file"), ("zeromq", self.zeromq_address, "keys")
        for name, address, access_key in feeds:
            if address and not ipaddress.ip_address(address[0]).is_loopback and not getattr(self, access_key):
                raise ValueError(f"{name} is open to other hosts, so it needs feeds.{access_key}")
        for key in self.keys:
            if not re.match(KEY_PATTERN, key):
                raise ValueError(f"keys has {key!r}, which is not a public CURVE key of 40 characters")


def _listen_address(name: str, value: str | int | bool, default_port: int) -> tuple[str, int] | None:
    """Parse a feed's IP address and port, either of which may be left out. Return None if the feed is off."""
    if (text := str(value).strip().lower()) in ("false", "off"):
        return None
    text = "" if text == "true" else f":{text}" if text.isdigit() else text.removesuffix("/")
    match = re.fullmatch(r"(?:http://|tcp://)?(?:\[(.+)\]|([^:]*))(?::([0-9]{1,5}))?", text)
    with suppress(ValueError):
        if match and 0 < (port := int(match[3] or default_port)) < 65536:
            address = match[1] or {"": "127.0.0.1", "localhost": "127.0.0.1", "*": "0.0.0.0"}.get(match[2], match[2])
            return str(ipaddress.ip_address(address)), port
    raise ValueError(f'{name} is {value!r}, which is not like "127.0.0.1:{default_port}", "0.0.0.0" or false')


class QueueSection(Section, frozen=True):
    """The [queue] table, which sets how batch jobs share the pool, and how long their records are kept."""

    half_life: Duration = Duration(86400)
    weights: dict[str, float] = field(default_factory=dict)  # by the name of a Unix group
    keep_records: Duration = Duration(400 * 86400)

    def __post_init__(self) -> None:
        if not 60 <= self.half_life <= 3650 * 86400:
            raise ValueError("half_life must be from 1m to 3650d")
        if not 3600 <= self.keep_records <= 3650 * 86400:
            raise ValueError("keep_records must be from 1h to 3650d")
        if len(self.weights) > MAX_WEIGHTS:
            raise ValueError(f"weights can name at most {MAX_WEIGHTS} groups")
        for name, weight in self.weights.items():
            _check_account_name(name)
            if not 0.01 <= weight <= 100:
                raise ValueError(f"weights gives {name!r} the weight {weight:g}, which must be from 0.01 to 100")


def _check_account_name(name: str) -> None:
    if not name.isprintable() or name != name.strip() or re.search(r"[,:]|\A@?\Z", name):
        raise ValueError(f"{name!r} is not the name of one user or group")


class JobsSection(Section, frozen=True):
    """The [jobs] table, which sets the limits and grace times of jobs."""

    vacate_time: Duration = Duration(30)
    keep_time: Duration = Duration(7 * 86400)
    output_limit: Size | None = None
    undo_limit: Size = Size(16 * GIB)
    wrapper: str = ""
    signal_first_only: bool = False
    restart_after: Duration | None = None
    per_user: int = 10_000

    def __post_init__(self) -> None:
        if self.restart_after is not None and not 5 <= self.restart_after <= 365 * 86400:
            raise ValueError("restart_after must be from 5s to 365d")
        if self.per_user < 1:
            raise ValueError("per_user must be at least 1")
        if self.wrapper and (not self.wrapper.startswith("/") or "\0" in self.wrapper):
            raise ValueError("wrapper must be the whole path of a program, like /usr/local/libexec/job-wrapper")
        if self.output_limit is not None and self.output_limit < 4 * MIB:
            raise ValueError("output_limit must be at least 4MiB")
        if not MIB <= self.undo_limit <= 1 << 50:
            raise ValueError("undo_limit must be from 1MiB to 1024TiB")
        if self.keep_time < 60:
            raise ValueError("keep_time must be at least 1m")


class FilesSection(Section, frozen=True):
    """The [files] table, which says whose files a task sees in the folders that it names, and limits its own."""

    scratch: tuple[str, ...] = ()
    local: tuple[str, ...] = ()
    size_limit: Size = Size(16 * GIB)

    def __post_init__(self) -> None:
        if not 64 * MIB <= self.size_limit <= 4096 * GIB:
            raise ValueError("size_limit must be from 64MiB to 4TiB")
        named = [Path(folder) for folder in (*self.scratch, *self.local)]
        if len(named) > MAX_NAMED_FOLDERS:
            raise ValueError(f"scratch and local can name at most {MAX_NAMED_FOLDERS} folders together")
        for folder in named:
            if folder.root != "/" or len(folder.parts) < 2 or ".." in folder.parts or "\0" in str(folder):
                raise ValueError(f"{str(folder)!r} is not the whole path of a folder below /, like /scratch")
        for inner, outer in permutations(named, 2):
            if inner.is_relative_to(outer):
                raise ValueError(f"{str(inner)!r} is in {str(outer)!r}, which is named too. Name only one of them")


class MovesSection(Section, frozen=True):
    """The [moves] table, which says how tasks are moved from this host."""

    mode: MoveMode = MoveMode.AUTO
    max_freeze: Duration | None = None
    bandwidth: Size | None = None  # Bytes per second, for all the pages that leave the host.
    tracker: Literal["auto", "hashes"] = "auto"
    # The lowest share of its normal speed to which a task is throttled so that pre-copy converges.
    least_speed: float = 0.25
    audit: bool = False

    def __post_init__(self) -> None:
        if self.max_freeze is not None and self.max_freeze <= 0:
            raise ValueError("max_freeze must be more than 0")
        if self.bandwidth is not None and self.bandwidth < MIB:
            raise ValueError('bandwidth is in bytes a second, and must be at least "1MiB"')
        if not 0.05 <= self.least_speed <= 1:
            raise ValueError("least_speed must be from 0.05 to 1")


class NetworkSection(Section, frozen=True):
    """The [network] table, which defines the overlay network of the tasks."""

    range: str = "10.201.0.0/16"
    port: int = 4789
    mtu: int = 1450
    together: tuple[tuple[str, ...], ...] = ()  # Groups of users whose tasks can reach each other.

    def __post_init__(self) -> None:
        if not 8 <= (network := self.addresses).prefixlen <= 29:
            raise ValueError("range must be between a /8 and a /29")
        if network.is_loopback or network.is_multicast or network.is_link_local or not network[0].packed[0]:
            raise ValueError(f"range {self.range} is reserved for another use")
        if not 1 <= self.port <= 65535:
            raise ValueError("port must be from 1 to 65535")
        if not 576 <= self.mtu <= 65000:
            raise ValueError("mtu must be from 576 to 65000")
        counts = Counter(user for users in self.together for user in {*users})
        if twice := [user for user, count in counts.items() if count > 1]:
            raise ValueError(f"together lists {twice[0]} in two groups")

    @property
    def summary(self) -> str:
        """Describe the settings that all hosts must agree on."""
        return f"{self.addresses} with port {self.port} and MTU {self.mtu}"

    def segment_users(self, user: str) -> tuple[str, ...]:
        """Return the users whose tasks share a segment with this user's tasks, including the user."""
        return next((users for users in self.together if user in users), (user,))

    @property
    def addresses(self) -> ipaddress.IPv4Network:
        try:
            return ipaddress.IPv4Network(self.range.strip())
        except ValueError:
            raise ValueError(f"range {self.range!r} is not an IPv4 network like 10.201.0.0/16") from None


class HostSection(Section, frozen=True):
    """One [hosts."GLOB"] table, which applies to the matching hosts. None means that a key is not set."""

    memory_reserve: Size | None = None
    closed: str | tuple[str, ...] | None = None
    timezone: str | None = None
    yield_to_owner: bool | None = None
    yield_memory: bool | None = None
    idle_time: Duration | None = None
    owners: str | tuple[str, ...] | None = None
    priority_group: str | None = None
    access_within: Duration | None = None
    gpus: int | None = None
    speed: float | None = None
    allowed_groups: str | int | tuple[str | int, ...] | None = None
    failure_domain: str | int | None = None

    @property
    def settings(self) -> HostSettings:
        """Return the table's keys in the normalised form that is sent to hosts."""
        closed, owners = (
            tuple(filter(None, [value])) if isinstance(value, str) else value for value in (self.closed, self.owners)
        )
        idle, access = (None if value is None else float(value) for value in (self.idle_time, self.access_within))
        group = self.priority_group and self.priority_group.removeprefix("@")
        allowed = (self.allowed_groups,) if isinstance(self.allowed_groups, str | int) else self.allowed_groups
        groups = None if allowed is None else tuple(str(name).removeprefix("@") for name in allowed)
        return HostSettings(
            closed,
            self.timezone,
            self.yield_to_owner,
            idle,
            owners,
            group,
            access,
            self.gpus,
            self.speed,
            groups,
            self.yield_memory,
        )

    def __post_init__(self) -> None:
        if self.timezone is not None:
            hours.parse_zone(self.timezone)
        settings = self.settings
        hours.parse(settings.closed or ())
        for name in (*(settings.owners or ()), *(settings.allowed_groups or ()), *filter(None, [self.priority_group])):
            _check_account_name(name)
        if self.idle_time is not None and self.idle_time < 1:
            raise ValueError("idle_time must be at least 1s")
        if self.gpus is not None and not 0 <= self.gpus <= MAX_GPUS:
            raise ValueError(f"gpus must be from 0 to {MAX_GPUS}")
        if self.speed is not None and not 0.001 <= self.speed <= 1e6:
            raise ValueError("speed must be from 0.001 to 1000000")
        # Somebody who writes a bare 512 surely means megabytes.
        if self.memory_reserve and self.memory_reserve < MIB:
            raise ValueError(f'memory_reserve is only {self.memory_reserve} bytes; give it a unit, like "512M"')


class LocalSection(Section, frozen=True):
    """The [local] table, which gives this host's name and its cgroups."""

    name: str = field(default_factory=lambda: socket.gethostname().partition(".")[0])
    cgroup: str = "sojourn"
    keeper_cgroup: str = "sojourn-keepers"

    def __post_init__(self) -> None:
        if not re.match(HOST_PATTERN, self.name):
            raise ValueError(f"name {self.name!r} is not a host name")
        for path in (self.cgroup, self.keeper_cgroup):
            if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", path):
                raise ValueError(f"{path!r} is not a cgroup's path below the root, like sojourn")
        if Path(self.keeper_cgroup).is_relative_to(self.cgroup) or Path(self.cgroup).is_relative_to(self.keeper_cgroup):
            raise ValueError("cgroup and keeper_cgroup must not contain each other")


class Config(Section, frozen=True):
    """The whole configuration file."""

    version: int = FORMAT_VERSION
    balance: BalanceSection = BalanceSection()
    balancer: BalancerSection = BalancerSection()
    feeds: FeedsSection = field(default_factory=FeedsSection)
    files: FilesSection = FilesSection()
    jobs: JobsSection = JobsSection()
    queue: QueueSection = QueueSection()
    moves: MovesSection = MovesSection()
    network: NetworkSection = NetworkSection()
    hosts: dict[str, HostSection] = field(default_factory=dict)
    local: LocalSection = field(default_factory=LocalSection)

    def __post_init__(self) -> None:
        least = self.jobs.vacate_time + ACCESS_MARGIN_SECONDS
        for glob, table in self.hosts.items():
            if table.access_within is not None and table.access_within < least:
                raise ValueError(
                    f"access_within of hosts.{glob!r} cannot be kept: a guest gets jobs.vacate_time, "
                    f"{self.jobs.vacate_time:g}s, to end, and making room takes {ACCESS_MARGIN_SECONDS:g}s more. "
                    f"Give it at least {least:g}s, or shorten the vacate time"
                )

    def host_settings(self, host: str) -> HostSettings:
        """Return the host's settings. For each key, the last matching [hosts] table that sets the key wins."""
        settings = HostSettings()
        for glob, table in self.hosts.items():
            settings = table.settings.merged_over(settings) if fnmatchcase(host, glob) else settings
        return settings

    def failure_domain(self, host: str) -> str | None:
        values = [table.failure_domain for glob, table in self.hosts.items() if fnmatchcase(host, glob)]
        return next((str(value).strip().casefold() for value in reversed(values) if value is not None), None) or None

    def memory_reserve_bytes(self, host: str) -> int:
        values = [table.memory_reserve for glob, table in self.hosts.items() if fnmatchcase(host, glob)]
        return next((int(value) for value in reversed(values) if value is not None), DEFAULT_MEMORY_RESERVE_BYTES)


def load(path: Path | None = None) -> Config:
    """Read a configuration file. The default file may be missing, but a file that is named explicitly must exist."""
    is_default, path = path is None, path or paths.CONFIG_FILE
    if is_default and not os.path.lexists(path):
        try:
            return Config()
        except ValueError as error:
            raise SojournError(f"This host's {error}. Set local.name in {path}.", ErrorKind.USAGE) from None
    return parse(tomlfile.read_table(path), path)


def parse(table: dict[str, Any], path: Path) -> Config:
    tomlfile.check_version(table, FORMAT_VERSION, path)
    return tomlfile.convert(table, Config, path, _quantity)


def _quantity(kind: type, value: object) -> Duration | Size:
    if isinstance(value, Duration | Size):
        return value
    return Duration(parse_duration(str(value))) if kind is Duration else Size(parse_size(str(value)))
