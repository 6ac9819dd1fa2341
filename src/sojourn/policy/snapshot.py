"""All that the policy is told. Times count from now, so it needs no clock, and no job's length is among the facts."""

from math import inf

from msgspec import field

from sojourn.model.hosts import HostState
from sojourn.model.record import Record
from sojourn.text import MIB

NEW_TASK_LOAD = 1.0


class Host(Record, frozen=True):
    """One whose migrator answers. Any other is left out of the snapshot, and so are its tasks."""

    name: str
    cpus: float
    owner_load: float
    memory_room_bytes: int  # free, less its reserve
    # How far its load has lately been below and above what is given for it and its tasks.
    load_dip: float = 0.0
    load_peak: float = 0.0
    memory_bytes: int = 0
    speed: float = 1.0  # of one core, beside those of other hosts
    instructions: frozenset[str] = frozenset()
    fresh: bool = True  # or its monitor is silent, and the figures above are old
    state: HostState = HostState.UP
    present: frozenset[int] = frozenset()  # the users who have made it `owned`
    closes_in_seconds: float = inf
    going_down: bool = False
    gpus: int = 0
    priority_gid: int | None = None
    access_seconds: float = inf
    vacate_seconds: float = 0.0
    bustle: float = 0.0  # from 0 to 1: how much its owner has lately been running short commands


class Task(Record, frozen=True):
    id: str
    host: str
    load: float
    cpu_seconds: float
    memory_bytes: int
    movable: bool = True  # for the sake of balance: it runs, and has been measured
    heading: str | None = None  # the destination of a move under way
    barred: frozenset[str] = frozenset()  # hosts that lately refused it
    gang: str | None = None  # the same for ranks that wait for each other
    came_from: str | None = None
    rested_seconds: float = inf  # since its last move
    uid: int = 0
    groups: frozenset[int] = frozenset()
    claim_bytes: int = 0  # set aside for it, whatever it uses
    sampled_bytes: int | None = None  # what its host's room already allows for, if that is not `memory_bytes`
    gpus: int = 0
    hosts: frozenset[str] | None = None  # that it is limited to
    pinned: bool = False
    unit: str | None = None  # the same for tasks that stop only together
    # The rest matters only once it has to leave.
    unwelcome: bool = False  # its user has vacated it from this host
    refused: frozenset[str] = frozenset()  # like `barred`, but only since it had to leave
    stuck: bool = False  # so many have refused it that the cause is its own
    savable: bool = True
    held: bool = False  # for an owner, or the hours
    leaving: bool = False  # it is being checkpointed to stop, or has had its kill signal
    traffic: float = 1.0  # what a move sends for each byte of its memory, by its source's last estimate

    @property
    def traffic_bytes(self) -> int:
        return int(self.memory_bytes * self.traffic)

    @property
    def size_bytes(self) -> int:
        return max(self.memory_bytes, self.claim_bytes)


class Newcomer(Record, frozen=True):
    id: str
    load: float = NEW_TASK_LOAD
    memory_bytes: int = 0  # that it is expected to use
    claim_bytes: int = 0  # without which it does not start
    gpus: int = 0
    hosts: frozenset[str] | None = None
    origin: str = ""
    is_rank: bool = False
    computes: bool = True  # a launcher does not, and stays at home


class Request(Record, frozen=True):
    """Tasks that start together or not at all."""

    id: str
    newcomers: tuple[Newcomer, ...]
    uid: int = 0
    groups: frozenset[int] = frozenset()
    waited_seconds: float = 0.0
    first_seconds: float = 0.0  # for which it has been the oldest of its user's
    barred: frozenset[str] = frozenset()
    joins: bool = False  # a job that runs, and may be waiting for it
    restores: bool = False  # from checkpoints, so that it is worth only a stay of some length
    promised: tuple[str, ...] = ()  # hosts, as the last plan gave them


class Prices(Record, frozen=True):
    """What moves take. The defaults stand until `learning` has seen real ones."""

    move_seconds: float = 0.5
    bytes_per_second: float = 100 * MIB
    links: dict[tuple[str, str], float] = field(default_factory=dict)  # bytes a second, where that is known
    overlap_bytes: int = 256 * MIB  # at most this much of a task is on the destination twice for a moment

    def seconds(self, size_bytes: int, source: str = "", destination: str = "") -> float:
        return self.move_seconds + size_bytes / self.links.get((source, destination), self.bytes_per_second)


class Snapshot(Record, frozen=True):
    hosts: tuple[Host, ...]
    tasks: tuple[Task, ...] = ()
    requests: tuple[Request, ...] = ()
    automatic: bool = True  # tasks move for the sake of balance
    prices: Prices = Prices()
    moves_per_host: int = 2
    moves_per_link: int = 1
