"""What the moves and checkpoints of one migrator share."""

from dataclasses import dataclass

from sojourn.rpc.zmq_transport import Transport
from sojourn_migrator.cluster.heartbeat_queue import HeartbeatQueue
from sojourn_migrator.cluster.home_clients import HomeClients
from sojourn_migrator.home.direct_writes import DirectWrites
from sojourn_migrator.preflight.host_checks import HostChecks
from sojourn_migrator.tasks.manager import TaskManager
from sojourn_migrator.tasks.vacate_deadline import VacateDeadline


@dataclass(frozen=True)
class MoveContext:
    """The parts of the migrator that both ends of a move, and a checkpoint, work with."""

    tasks: TaskManager
    transport: Transport
    checks: HostChecks
    heartbeat: HeartbeatQueue
    vacate_deadline: VacateDeadline
    homes: HomeClients
    direct_writes: DirectWrites
