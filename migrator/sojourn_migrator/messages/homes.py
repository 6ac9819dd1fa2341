"""The requests between the migrators on a task's home and on its present host. Only ever add to these messages."""

from typing import Annotated

from msgspec import Meta

from sojourn.model.homes import Home
from sojourn.model.reasons import Reason
from sojourn.model.record import MoveId, Record, TaskId
from sojourn.model.tasks import TaskSpec
from sojourn.rpc.envelope import Call
from sojourn_migrator.messages.files import FileInfo, SharingProbe
from sojourn_migrator.messages.migration import CompareFiles, FileComparison


class DescribeHome(Call[Home], frozen=True):
    """The migrator on the host where a job was typed asks the host that `--home` names to be the job's home."""

    work_folder: bytes


class LookFromHome(Call[tuple[tuple[bool, FileInfo], ...]], frozen=True):
    """A migrator asks a home, on behalf of a user, what it sees of some probes, to learn which mounts the two share.

    The reply says for each probe whether the home sees it, and describes the folder that the probe is for.
    """

    probes: tuple[tuple[bytes, SharingProbe], ...]  # each with its folder


class HomeClaim(Record, frozen=True):
    """The claim of a migrator that its host has a task, or is about to get it. The home checks the claim."""

    spec: TaskSpec
    pod: Annotated[str, Meta(max_length=64)]
    epoch: int  # the epoch under which the pod runs the task, or will run it


class OpenHomeFiles(Call[None], frozen=True):
    """A migrator asks a home to serve a pod over the connection that will greet the page stream's port with `token`."""

    claim: HomeClaim
    token: MoveId
    key: bytes


class CloseHomeFiles(Call[None], frozen=True):
    """A migrator tells a home that a pod has ended. The reply comes once the pod's locks are released."""

    claim: HomeClaim


class CompareAtHome(Call[FileComparison], frozen=True):
    """The destination of a restore has the home compare those files with the checkpoint that the home will serve."""

    claim: HomeClaim
    files: CompareFiles


class DropCachedNames(Call[None], frozen=True):
    """A migrator tells a home that a task which has used one of its shares directly is to be served that share."""


class HoldForLostWrites(Call[None], frozen=True):
    """A home tells a task's host that it has crashed before the task's direct writes were on its disk."""

    task: TaskId
    reason: Reason
