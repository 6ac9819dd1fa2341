"""Restores every process's parent, session and exit status, or refuses the task before the freeze."""

import os
import time

from msgspec import field

from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.record import Record
from sojourn_migrator.criu import image
from sojourn_migrator.linux import process_info, remote_syscalls
from sojourn_migrator.linux.remote_syscalls import Syscall
from sojourn_migrator.refusal import TRANSIENT, Refusal
from sojourn_migrator.supplements import criu_images
from sojourn_migrator.supplements.base import StoppedTask, Supplement, TaskProcesses
from sojourn_migrator.supplements.tree import shared_objects
from sojourn_migrator.supplements.tree.planner import Obstacle, TreeMember, TreePlan, TreePlanner

_CODE = ReasonCode.FAMILY
# A parent that waits for its zombie has reaped it within these pauses.
_PAUSES_SECONDS = (0.01, 0.04, 0.15, 0.3, 0.5)
_SET_SUBREAPER, _GET_SUBREAPER = 36, 37
_DEAD = 2  # CRIU's TASK_DEAD


class SavedTree(Record, frozen=True):
    """Records how the tree is to be rebuilt, and what must be undone afterwards."""

    plan: TreePlan
    # The adopters that are subreapers only during the restore.
    temporary_subreapers: list[int] = field(name="no_subreapers")


class ProcessTree(Supplement[SavedTree]):
    """Rearranges CRIU's image of the process tree, so that CRIU can rebuild the tree as it was."""

    name = "process-tree"

    def inspect(self, task: TaskProcesses) -> str | None:
        plan, lasting = _examine(task, running=True)
        for pause in _PAUSES_SECONDS:
            if lasting:
                time.sleep(pause)
                plan, current = _examine(task, running=True)
                lasting = [obstacle for obstacle in lasting if obstacle in current]
        if lasting:
            raise Refusal(_reason(task, obstacle, _CODE) for obstacle in lasting)
        if plan.adopters:
            return "it has a process that is in another session than its parent"
        return "it has a zombie with an exit status over 127" if plan.statuses else None

    async def save(self, task: StoppedTask) -> SavedTree | None:
        plan, obstacles = _examine(task, running=False)
        if obstacles:
            raise Refusal(_reason(task, obstacle, TRANSIENT if obstacle.is_zombie else _CODE) for obstacle in obstacles)
        flags = {pid: bytearray(4) for pid in plan.adopters}
        for pid, flag in flags.items():
            if not await task.tracer.can_call(pid) or await task.tracer.call(pid, "prctl", _GET_SUBREAPER, flag):
                raise Refusal([_reason(task, _cannot_adopt(pid), _CODE)])
        return SavedTree(plan, [pid for pid in flags if not any(flags[pid])]) if flags or plan.statuses else None

    def patch(self, task: StoppedTask, saved: SavedTree) -> None:
        """Rearrange the tree, and write the files `adopter-PID` and `status-PID` for native/preload_process_tree.c."""
        for pid in saved.plan.adopters:
            (task.images / f"adopter-{pid}").touch()
        for pid, status in saved.plan.statuses.items():
            (task.images / f"status-{pid}").write_text(str(status))
        if saved.plan.orphans:
            _rearrange(task, saved.plan)

    async def restore(self, task: StoppedTask, saved: SavedTree) -> None:
        calls = [Syscall(pid, pid, "prctl", (_SET_SUBREAPER, 0)) for pid in saved.temporary_subreapers]
        for leader, parent in saved.plan.lost_leaders.items():
            calls.append(Syscall(parent, parent, "wait4", (leader, 0, os.WNOHANG)))
        await task.tracer.require(calls, "the adoption of a daemon")


def _members(task: TaskProcesses) -> list[TreeMember]:
    """Return the task's processes, including zombies, with each parent before its children."""
    members: dict[int, TreeMember] = {}
    for pid in process_info.tree(task.shepherd or task.pids[0]):
        fields = process_info.stat_fields(pid)
        if fields and fields[0] != "X" and (int(fields[1]) in members or not members):
            # With more threads, only the first thread has ended.
            is_zombie = fields[0] == "Z" and fields[17] == "1"
            parent, group, session = map(int, fields[1:4])
            members[pid] = TreeMember(pid, parent, group, session, is_zombie, int(fields[49]))
    if not members:
        raise ProcessLookupError
    return list(members.values())


def _examine(task: TaskProcesses, *, running: bool) -> tuple[TreePlan, list[Obstacle]]:
    planner = TreePlanner(members := _members(task), root_is_subreaper=task.isolation.root_is_subreaper)
    obstacles = [*planner.obstacles(), *shared_objects.obstacles(task, members, planner)]
    obstacles += () if remote_syscalls.SUPPORTED else map(_cannot_adopt, planner.plan.adopters)
    # During the freeze, CRIU itself traces every thread.
    obstacles += shared_objects.traced_threads(task) if running else ()
    return planner.plan, obstacles


def _cannot_adopt(pid: int) -> Obstacle:
    return Obstacle(pid, "has a child in another session, which can be restored only for an x86-64 program")


def _reason(task: TaskProcesses, obstacle: Obstacle, code: ReasonCode) -> Reason:
    remedy = "its parent has waited for it" if obstacle.is_zombie else "that has ended"
    return task.reason(code, obstacle.pid, f"{obstacle.predicate}. The task can move once {remedy}.")


def _rearrange(task: StoppedTask, plan: TreePlan) -> None:
    """List the orphans as children of the root, and add a zombie for each session leader that has exited."""
    pstree_entry = task.criu.module("images.pstree_pb2").pstree_entry
    with criu_images.edited_entries(task, "pstree.img", pstree_entry) as entries:
        for entry in entries:
            if entry.pid in plan.orphans:
                entry.ppid = entries[0].pid
        for leader, parent in plan.lost_leaders.items():
            entries.append(pstree_entry(pid=leader, ppid=parent, pgid=leader, sid=leader, threads=[leader]))
            _write_zombie(task, leader, parent)


def _write_zombie(task: StoppedTask, pid: int, parent: int) -> None:
    """Write the core image of a zombie, using the parent's image as a template."""
    formats, template = task.criu.module("images.core_pb2"), (task.images / f"core-{parent}.img").read_bytes()
    state = formats.task_core_entry(task_state=_DEAD, exit_code=0, personality=0, flags=0, blk_sigset=0, comm="leader")
    core = formats.core_entry(mtype=formats.core_entry.FromString(next(image.records(template))).mtype, tc=state)
    (task.images / f"core-{pid}.img").write_bytes(image.with_records(template, [core.SerializeToString()]))
