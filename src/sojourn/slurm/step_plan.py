"""Describes each task of a step: its command, its variables and its files."""

import os
import resource
import shutil
import socket
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sojourn.slurm import file_names, mpi, resources
from sojourn.slurm.allocation import NodeShare, node_name
from sojourn.slurm.hostlist import compress_hosts
from sojourn.slurm.job_environment import callers_environment, exported
from sojourn.slurm.multi_prog import commands_of_tasks
from sojourn.slurm.node_tasks import PMI_FD
from sojourn.slurm.options import ParsedOptions, refusal
from sojourn.slurm.step_link import StartTasks, StepTask
from sojourn.slurm.step_placement import deal_ranks, parse_distribution
from sojourn.slurm.values import choice
from sojourn.system.umask import current_umask

_STREAMS = ("input", "output", "error")
_LIMITS = tuple(
    getattr(resource, f"RLIMIT_{name}") for name in ["AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "STACK"]
)


class StepPlan(NamedTuple):
    """Everything that `srun` needs to run a step."""

    id: str  # JOB.STEP
    nodes: dict[str, StartTasks]  # by the node's name
    files: tuple[str | None, ...]  # The files that srun opens as its own standard streams.
    append: bool


def _encoded(variables: Mapping[str, object]) -> tuple[bytes, ...]:
    return tuple(os.fsencode(f"{name}={value}") for name, value in variables.items())


def _find_program(name: str, folder: str) -> str:
    """Search srun's own PATH, which --export may not pass on, and then the working folder."""
    return name if "/" in name else shutil.which(name) or shutil.which(name, path=folder) or name


class _Streams:
    """The values of --input, --output and --error: all, none, a task's number, or a file name."""

    def __init__(self, given: ParsedOptions, step: int, tasks: int) -> None:
        job, variables = int(os.environ["SLURM_JOB_ID"]), os.environ
        self._names = [given.get(stream) or "all" for stream in _STREAMS]
        self._names[2] = given.get("error") or self._names[1]
        if "pty" in given:
            self._names = ["0"] * 3
        self._tasks = tasks
        self._values: dict[str, str | int] = {
            "j": job,
            "J": f"{job}.{step}",
            "s": step,
            "A": int(variables.get("SLURM_ARRAY_JOB_ID", job)),
            "a": int(variables.get("SLURM_ARRAY_TASK_ID", file_names.NO_INDEX)),
            "u": variables.get("SLURM_JOB_USER", variables.get("USER", "")),
            "x": given.get("job-name") or variables.get("SLURM_JOB_NAME", ""),
        }

    def _is_rank(self, name: str) -> bool:
        return name.isdecimal() and len(name) < 10 and int(name) < self._tasks

    def of_srun(self, folder: str) -> tuple[str | None, ...]:
        return tuple(
            None
            if name.lower() in ("all", "-", "none") or self._is_rank(name) or file_names.is_per_node(name)
            else os.path.join(folder, file_names.expand_name(name, self._values))
            for name in self._names
        )

    def of_task(self, rank: int, node: int, host: str) -> tuple[bytes | None, bytes | None, bytes | None]:
        def file(name: str) -> bytes | None:
            if name.lower() == "none" or (self._is_rank(name) and int(name) != rank):
                return b"/dev/null"
            values: dict[str, str | int] = {**self._values, "t": rank, "n": node, "N": host}
            return os.fsencode(file_names.expand_name(name, values)) if file_names.is_per_node(name) else None

        return file(self._names[0]), file(self._names[1]), file(self._names[2])


def _step_variables(given: ParsedOptions, step: int, shares: Sequence[NodeShare]) -> dict[str, str]:
    counts = [share.tasks for share in shares]
    address = socket.gethostbyname(socket.gethostname())
    values: dict[str, object] = {
        "STEP_ID": step,
        "STEPID": step,
        "STEP_NODELIST": compress_hosts(node_name(share.node) for share in shares),
        "STEP_NUM_NODES": len(shares),
        "STEP_NUM_TASKS": sum(counts),
        "STEP_TASKS_PER_NODE": resources.format_counts(counts),
        "LAUNCH_NODE_IPADDR": address,
        "SRUN_COMM_HOST": address,
        "CPUS_PER_TASK": given.get("cpus-per-task"),
        "JOB_NAME": given.get("job-name"),
    }
    if "preserve-env" not in given:
        values |= {"NNODES": len(shares), "NTASKS": sum(counts), "NPROCS": sum(counts)}
        values["TASKS_PER_NODE"] = values["STEP_TASKS_PER_NODE"]
    return {f"SLURM_{name}": str(value) for name, value in values.items() if value is not None}


def plan_step(given: ParsedOptions, step: int, shares: Sequence[NodeShare]) -> StepPlan:
    size, here = sum(share.tasks for share in shares), socket.gethostname()
    folder, streams = os.path.abspath(given.get("chdir") or "."), _Streams(given, step, size)
    variables = exported(callers_environment(), given.get("export")) | _step_variables(given, step, shares)
    hosts = [node_name(share.node) for share in shares]
    ranks = deal_ranks([share.tasks for share in shares], given.convert("distribution", parse_distribution) or size)
    gpus = [_gpus_of_tasks(given, share) for share in shares]
    first, *rest = given.operands
    commands = commands_of_tasks(first, rest, size) if "multi-prog" in given else [given.operands] * size
    programs = {name: _find_program(name, folder) for name in {command[0] for command in commands}}
    commands = [[programs[command[0]], *command[1:]] for command in commands]
    has_pmi = size > 1 and not mpi.is_daemon(first)
    mpi_type = (given.get("mpi") or "") * has_pmi
    if "multi-prog" not in given and mpi.needs_mpirun(os.path.join(folder, programs[first]), mpi_type):
        if "label" in given or any(file_names.is_per_node(given.get(stream) or "") for stream in _STREAMS):
            reason = "Open MPI's own mpirun starts the ranks. Call it yourself, with its options for output."
            raise refusal("For an Open MPI program, --label or a file for each task", reason)
        hosts_of_ranks = [host for host, own in zip(hosts, ranks, strict=True) for _ in own]
        commands = [list(mpi.under_mpirun(commands[0], hosts_of_ranks))]
        # mpirun finds the job's nodes in these variables, and needs srun on its PATH.
        job = {name: value for name, value in os.environ.items() if name in ("PATH", "SLURM_TASKS_PER_NODE")}
        hosts, ranks, gpus, has_pmi, variables = [here], [[0]], [[None]], False, mpi.with_mpi_settings(variables | job)
    if has_pmi:
        variables = mpi.with_mpi_settings(variables) | {"PMI_FD": str(PMI_FD), "PMI_SIZE": str(size)}
    if "pty" in given and hosts[0] != here:
        raise refusal("--pty on another node", f"Leave {here} among the step's nodes.")
    umask = current_umask()
    append = given.convert("open-mode", choice("append", "truncate")) == "append"
    label_width = len(str(size - 1)) if "label" in given and "pty" not in given else 0
    nodes = {}
    for node, (host, own) in enumerate(zip(hosts, ranks, strict=True)):
        of_node = {"SLURM_NODEID": node, "SLURM_GTIDS": ",".join(map(str, own))}
        of_node |= dict.fromkeys(("SLURMD_NODENAME", "HOSTNAME"), host)
        tasks = (
            StepTask(
                rank,
                tuple(map(os.fsencode, commands[rank])),
                _encoded({"SLURM_PROCID": rank, "SLURM_LOCALID": local} | ({"PMI_RANK": rank} if has_pmi else {})),
                streams.of_task(rank, node, host),
                gpus[node][local],
            )
            for local, rank in enumerate(own)
        )
        nodes[host] = StartTasks(
            tuple(tasks),
            _encoded(variables | of_node),
            os.fsencode(folder),
            umask,
            tuple((kind, resource.getrlimit(kind)[0]) for kind in _LIMITS),
            label_width,
            by_lines=bool(label_width) or (len(commands) > 1 and "unbuffered" not in given),
            append=append,
            has_pmi=has_pmi,
            is_remote=host != here,
            shares_streams=host == here and ("pty" in given or (len(commands) == 1 and not label_width)),
            shares_terminal="pty" in given,
        )
    return StepPlan(f"{os.environ['SLURM_JOB_ID']}.{step}", nodes, streams.of_srun(folder), append)


def _gpus_of_tasks(given: ParsedOptions, share: NodeShare) -> list[tuple[int, ...] | None]:
    """Return the GPUs that each task on a node sees. A step that asks for none sees all of the node's."""
    if not share.gpus:
        return [None] * share.tasks
    if "gpus-per-task" not in given and given.last_of("gres", "gpus", "gpus-per-node"):
        return [share.gpus] * share.tasks
    each = len(share.gpus) // share.tasks
    return [share.gpus[local * each : (local + 1) * each] for local in range(share.tasks)]
