"""Turns the options of `sbatch`, or of `srun` outside a job, into a request to the batch queue."""

import math
import os
import re
import shlex
import time
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import msgspec

from sojourn.client import workdir
from sojourn.client.batch import submit_batch
from sojourn.client.connection import Client
from sojourn.errors import SojournError
from sojourn.messages import commands
from sojourn.model import limits
from sojourn.model.array_specs import parse_array
from sojourn.model.batch import BatchOptions, TimeLimit
from sojourn.model.hosts import HostInfo
from sojourn.model.jobs import JobInfo
from sojourn.model.selectors import check_host, parse_signal
from sojourn.model.tasks import Launch
from sojourn.slurm import job_environment, labels, resources
from sojourn.slurm.allocation import ALLOCATION_VARIABLE, KEY_VARIABLE, JobAllocation
from sojourn.slurm.dependencies import parse_dependencies
from sojourn.slurm.errors import SlurmError, print_note, print_warning
from sojourn.slurm.hostlist import compress_hosts
from sojourn.slurm.installation import module_command
from sojourn.slurm.job_options import MEMORY_OPTIONS
from sojourn.slurm.options import ParsedOptions, refusal
from sojourn.slurm.resources import NodeLayout
from sojourn.slurm.step_placement import parse_distribution
from sojourn.slurm.values import choice, parse_memory, parse_moment, parse_time_limit
from sojourn.system.umask import current_umask
from sojourn.text import MIB, quoted

_MAX_NICE = 2147483645
_MAX_LABEL_LENGTH = limits.MAX_LABEL_LENGTH - 24  # The key counts towards the queue's limit too.
_TEXT_LABELS = (labels.PARTITION, labels.ACCOUNT, labels.COMMENT, labels.QOS, labels.WCKEY)  # named as their options


class JobRequest(NamedTuple):
    """A job that is ready to be submitted, once its launch has been given its streams."""

    submit: commands.Submit
    options: BatchOptions
    layout: NodeLayout


def working_folder(given: ParsedOptions) -> str:
    return os.path.normpath(os.path.join(os.fsdecode(workdir.folder()), given.get("chdir") or ""))


def _parse_nice(text: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,10}", text := text or "100") or abs(int(text)) > _MAX_NICE:
        raise ValueError(f"{quoted(text)} is not a whole number from -{_MAX_NICE} to {_MAX_NICE}")
    return int(text)


def _parse_warning(text: str) -> TimeLimit:
    match = re.fullmatch(r"(?:([BR]{1,2}):)?([^@:]+)(?:@([0-9]{1,5}))?", text.upper())
    if not match or int(match[3] or 0) > 65535:
        raise ValueError(f"{quoted(text)} is not like USR1@90 or B:TERM@60, with at most 65535 seconds")
    to_script = "B" in (match[1] or "")
    return TimeLimit(0, parse_signal(match[2]), float(match[3] or 60), to_script, not to_script)


def _time_limit(given: ParsedOptions) -> TimeLimit | None:
    warning = given.convert("signal", _parse_warning) or TimeLimit(0)
    seconds = min(given.convert("time", parse_time_limit) or 0, limits.MAX_TIME_LIMIT_SECONDS)
    return msgspec.structs.replace(warning, seconds=float(seconds)) if seconds else None


def _place(client: Client, given: ParsedOptions) -> tuple[NodeLayout, tuple[str, ...]]:
    """Return the job's layout, and the globs of the hosts that it may use."""
    wanted, excluded = resources.named_hosts(given)

    @cache
    def pool() -> dict[str, HostInfo]:
        return {info.host: info for info in client.call(commands.ListHosts()).hosts}

    def sizes() -> list[tuple[int, int]]:
        usable = (pool()[host] for host in wanted or pool() if host not in excluded)
        return [(math.ceil(info.cpus), info.memory_bytes or 0) for info in usable if info.cpus]

    for host in wanted:
        try:
            check_host(host, pool())
        except SojournError as error:
            raise SlurmError(f"Invalid node name specified: {error}") from None
    # Engines exclude the nodes on which a job has failed, which may be pods, or hosts that have left.
    excluded = [host for host in excluded if host in pool()]
    if excluded and (set(wanted) & set(excluded) or len(excluded) == len(pool())):
        raise SlurmError(f"{resources.UNAVAILABLE}: --exclude leaves out the hosts that the job needs.")
    globs = tuple(wanted) or (resources.globs_without(excluded, pool()) if excluded else ())
    if len(globs) > limits.MAX_GLOBS:
        raise SlurmError(f"--nodelist or --exclude has too many hosts: they need over {limits.MAX_GLOBS} patterns.")
    return resources.job_layout(given, len(wanted), sizes), globs


def _labels(given: ParsedOptions, submitter: str, name: str, layout: NodeLayout) -> dict[str, str]:
    wanted, excluded = resources.named_hosts(given)
    per_cpu = given.convert("mem-per-cpu", parse_memory) if given.last_of(*MEMORY_OPTIONS) == "mem-per-cpu" else None
    values = {key: given.get(key) for key in _TEXT_LABELS} | {
        labels.NODELIST: compress_hosts(wanted),
        labels.EXCLUDE: compress_hosts(excluded),
        labels.GRES: f"gpu:{layout.gpus}" if layout.gpus else None,
        labels.MEMORY_PER_CPU: str(per_cpu // MIB) if per_cpu else None,
        labels.EXCLUSIVE: "1" if "exclusive" in given else None,
        labels.REQUEUE: {"requeue": "1", "no-requeue": "0"}.get(given.last_of("requeue", "no-requeue") or ""),
        labels.NAME: name if labels.stored_name(name) != name else None,
        labels.NTASKS: str(sum(layout.tasks)),
        labels.CPUS_PER_TASK: str(layout.cpus_per_task),
        labels.CPUS: str(layout.cores * len(layout.tasks)),
        labels.SUBMITTER: submitter,
    }
    for key, value in values.items():
        if len(value or "") > _MAX_LABEL_LENGTH:
            raise SlurmError(f"The job's {key} is longer than {_MAX_LABEL_LENGTH} characters.")
    return {key: os.fsencode(value).decode(errors="replace") for key, value in values.items() if value}


def _prologue(layout: NodeLayout, is_exclusive: bool) -> str:
    """Return the shell commands that set what is known only in the pod, and then become the job's command."""
    lines = ["export SLURM_TASK_PID=$$", "[[ $SLURM_RESTART_COUNT != 0 ]] || unset SLURM_RESTART_COUNT"]
    if layout.gpus:
        lines.append("export SLURM_JOB_GPUS=$CUDA_VISIBLE_DEVICES")
    if is_exclusive:
        nodes = f"(x{len(layout.tasks)})" * (len(layout.tasks) > 1)
        lines.append("SLURM_CPUS_ON_NODE=$(exec -c /usr/bin/nproc)")
        lines.append(f"((SLURM_CPUS_ON_NODE > {layout.cores})) || SLURM_CPUS_ON_NODE={layout.cores}")
        lines.append(f'SLURM_JOB_CPUS_PER_NODE="$SLURM_CPUS_ON_NODE{nodes}"')
    if len(layout.tasks) > 1:
        lines += f"{shlex.join(module_command('sojourn.slurm.node_agent'))} start || exit", f"unset {KEY_VARIABLE}"
    return "\n".join((*lines, 'exec "$@"'))


def _launch(
    given: ParsedOptions, name: str, layout: NodeLayout, options: BatchOptions, command: Sequence[bytes]
) -> Launch:
    nodes, folder = len(layout.tasks), working_folder(given)
    variables = job_environment.inherited_variables(given)
    variables |= job_environment.job_variables(given, name, layout, options.array)
    allocation = JobAllocation(nodes, layout.cores, layout.gpus, options.exclusive)
    variables[ALLOCATION_VARIABLE] = msgspec.json.encode(allocation).decode()
    if nodes > 1:
        variables[KEY_VARIABLE] = os.urandom(32).hex()
    if sum(layout.tasks) > 1:
        from sojourn.slurm.mpi import with_mpi_settings  # Most jobs do without, and sbatch must start quickly.

        variables = with_mpi_settings(variables)
    umask = current_umask()
    if re.fullmatch("0?[0-7]{1,3}", chosen := os.environ.get("SLURM_UMASK", "")):
        umask = int(chosen, 8)
    return Launch(
        (b"/bin/bash", b"-p", b"-c", os.fsencode(_prologue(layout, options.exclusive)), b"slurmstepd", *command),
        tuple(os.fsencode(f"{variable}={value}") for variable, value in variables.items()),
        os.fsencode(folder),
        umask,
        environment_patterns=job_environment.variable_patterns(nodes, options.array is not None),
        ends_with_first=True,
    )


def build_request(
    client: Client, given: ParsedOptions, submitter: str, name: str, command: Sequence[bytes], shown: Sequence[str]
) -> JobRequest:
    """Return the request for a job that runs `command` on its first node, and is listed as `shown`."""
    given = resources.with_task_resources(given)
    if (clusters := given.get("clusters")) and not {labels.CLUSTER_NAME, "all"} & set(clusters.split(",")):
        raise refusal(f"--clusters={clusters}", f"The only cluster is {labels.CLUSTER_NAME}.")
    given.convert("distribution", parse_distribution)
    dependencies, needs_any = given.convert("dependency", parse_dependencies) or ((), False)
    array, time_limit = given.convert("array", parse_array), _time_limit(given)
    layout, globs = _place(client, given)
    nodes, restart = len(layout.tasks), given.last_of("requeue", "no-requeue") == "requeue"
    options = BatchOptions(
        array,
        dependencies,
        needs_any,
        ends_if_never_ready=given.convert("kill-on-invalid-dep", choice("yes", "no")) == "yes",
        hold="hold" in given,
        begin_at=given.convert("begin", lambda text: parse_moment(text, time.time())),
        nice=given.convert("nice", _parse_nice) or 0,
        exclusive="exclusive" in given,
        spread_hosts=nodes if nodes > 1 else 0,
        labels=_labels(given, submitter, name, layout),
    )
    submit = commands.Submit(
        _launch(given, name, layout, options, command),
        name=labels.stored_name(name),
        memory_limit_bytes=layout.memory_bytes,
        staged=nodes > 1 or restart,
        rsh_slots=nodes - 1,
        is_rank=nodes > 1,
        shown_command=tuple(map(os.fsencode, shown)),
        cpus=float(layout.cores),
        gpus=layout.gpus,
        hosts=globs,
        restart=restart,
        time_limit=time_limit,
    )
    return JobRequest(submit, options, layout)


def send_request(client: Client, given: ParsedOptions, request: JobRequest, failure: str) -> JobInfo | None:
    """Submit the job, or with --test-only say that it would be accepted. `failure` begins an error's message."""
    try:
        job = submit_batch(client, request.submit, request.options, check_only="test-only" in given)
    except SojournError as error:
        raise SlurmError(f"{failure}: {error}") from None
    if "test-only" in given:
        start = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(max(request.options.begin_at or 0, time.time())))
        cores, partition = request.options.labels[labels.CPUS], given.get("partition") or labels.DEFAULT_PARTITION
        print_note(
            f"Job {job.number or 0} to start at {start} or later using {cores} processors in partition {partition}"
        )
        return None
    if (given.get("mail-type") or "none").lower() != "none" and not given.last_of("quiet", "parsable"):
        print_warning("Sojourn sends no mail, so --mail-type has no effect.")
    return job
