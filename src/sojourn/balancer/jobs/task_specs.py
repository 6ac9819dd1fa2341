"""Checks a `run`, and gives ids and addresses to its tasks and to adopted processes."""

import math
import time
from collections import deque

from msgspec.structs import replace

from sojourn.balancer.hosts.segments import Segments
from sojourn.balancer.state import submission
from sojourn.balancer.state.registry import Registry
from sojourn.config.reloader import Reloader
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import commands
from sojourn.model import limits
from sojourn.model.record import User
from sojourn.model.selectors import check_host, check_job_name, matches
from sojourn.model.tasks import PRIVATE_FOLDERS, TaskSpec, within
from sojourn.text import format_size

_ALLOTMENTS = 256
_RETIREMENTS = 10  # of a minute each


class SpecBuilder:
    def __init__(self, registry: Registry, segments: Segments, reloader: Reloader) -> None:
        self._registry, self._segments, self._reloader = registry, segments, reloader
        self._allotted: deque[TaskSpec] = deque(maxlen=_ALLOTMENTS)  # to adoptions that may yet succeed
        self._retired: deque[set[str]] = deque(maxlen=_RETIREMENTS)

    def retire(self, jobs: set[str]) -> None:
        """The registry has dropped them. Hosts do so in their own time, and until then would answer for a namesake."""
        self._retired.append(jobs)

    def allot(self, user: User, arguments: tuple[bytes, ...]) -> TaskSpec:
        if arguments:
            self._check_room_for_job(user)
        (spec,) = self._new_specs(user, arguments, 1, None)
        self._allotted.append(spec)
        return spec

    def inherited(self, ask: commands.Submit) -> commands.Submit:
        """What joins a job keeps to that job's hosts, unless it names its own."""
        parent = self._registry.tasks.get(ask.parent or "")
        return replace(ask, hosts=parent.hosts) if parent and not ask.hosts else ask

    def check(self, ask: commands.Submit, home: str, members: list[str]) -> None:
        if ask.name is not None:
            check_job_name(ask.name)
        if ask.on is not None:
            check_host(ask.on, members)
        if ask.count + ask.rsh_slots > 1 and not ask.staged:
            raise SojournError("Several tasks start only staged.", ErrorKind.USAGE)
        if ask.restart and (ask.launch.copies_in or not ask.staged):
            raise SojournError(
                "What --copy-in sends is not kept, so such a job cannot have --restart.", ErrorKind.USAGE
            )
        if ask.gpus and ask.checkpoint_seconds:
            problem = "A task that is given GPUs cannot be checkpointed."
            raise SojournError(f"{problem} Leave out --gpus or --checkpoint-every.", ErrorKind.USAGE)
        folder, bound = ask.launch.folder.decode(errors="replace"), within(ask.launch.folder, PRIVATE_FOLDERS)
        if bound and ask.parent:
            raise SojournError(f"{folder} is {ask.parent}'s own, so no other task can work there. Use a shared folder.")
        if bound and ask.on not in (None, home):
            raise SojournError(f"{folder} is on {home} alone, so a task that works there cannot start on {ask.on}.")
        for glob in (glob for glob in ask.hosts if not any(matches(host, [glob]) for host in members)):
            raise SojournError(f"No host matches {glob!r}. `sojourn hosts` lists them.", ErrorKind.USAGE)
        only = home if bound else ask.on
        if not (hosts := [host for host in members if only in (None, host) and matches(host, ask.hosts)]):
            raise SojournError(f"It has to start on {only}, which --hosts leaves out. Add it there.", ErrorKind.USAGE)
        self._check_size(ask, hosts, only or ("those hosts" if ask.hosts else "the pool"))

    def _check_size(self, ask: commands.Submit, hosts: list[str], where: str) -> None:
        """What could not start even on empty hosts is refused, and not queued for ever."""
        registry, config, now = self._registry, self._reloader.config, time.monotonic()
        count = ask.rsh_slots + ask.is_rank if ask.rsh_slots else ask.count
        infos = [registry.host_info(host, now) for host in hosts if ask.rsh_slots or ask.gpus or ask.memory_limit_bytes]
        if ask.rsh_slots:
            cores = sum(math.ceil(info.cpus) for info in infos if info.cpus and registry.is_up(info.host, now))
            if count > (most := limits.MAX_RANKS_PER_CORE * cores):
                problem = f"{count} ranks are more than {where} can hold: {most}, on the {cores} cores that are up."
                raise SojournError(f"{problem} Nothing was started.", ErrorKind.REFUSED)
        places = 0.0
        for info in infos:
            gpus = config.rules(info.host).gpus or 0 if info.gpus is None else info.gpus
            memory = info.memory_bytes and info.memory_bytes - config.memory_reserve_bytes(info.host)
            by_memory = memory // ask.memory_limit_bytes if memory and ask.memory_limit_bytes else math.inf
            places += max(0, min(gpus // ask.gpus if ask.gpus else math.inf, by_memory))
        if infos and places < count:
            needs = [f"{ask.gpus} GPU{'s' * (ask.gpus > 1)}"] * bool(ask.gpus)
            needs += [f"{format_size(ask.memory_limit_bytes)} of memory"] if ask.memory_limit_bytes else []
            problem = f"Even with nothing else running, {where} would hold {places:.0f} of its {count} tasks"
            problem = problem if count > 1 else f"Even with nothing else running, {where} would not hold a task"
            raise SojournError(f"{problem} with {' and '.join(needs)}. See `sojourn hosts`.", ErrorKind.REFUSED)

    def specs_for(self, ask: commands.Submit, user: User) -> list[TaskSpec]:
        """Its berths come last."""
        parent, count = self._registry.tasks.get(ask.parent or ""), ask.count + ask.rsh_slots
        if parent is None:
            self._check_room_for_job(user)
        specs = self._new_specs(user, ask.shown or ask.launch.arguments, count, parent.job if parent else None)
        bound = within(ask.launch.folder, PRIVATE_FOLDERS)
        lease = self._reloader.config.jobs.restart_after
        launcher_only = bool(ask.rsh_slots) and not ask.is_rank
        leader = specs[0].task if ask.rsh_slots else ask.parent
        return [
            replace(
                spec,
                name=ask.name or (parent.name if parent else None),
                pinned=ask.pin or bound,
                memory_limit_bytes=ask.memory_limit_bytes,
                attached=ask.attached,
                bound_folder=ask.launch.folder if bound else None,
                batch=count,
                batch_of=specs[0].task,
                parent=ask.parent,
                launches=bool(ask.launch.needs),
                is_rsh_slot=(berth := index >= ask.count),
                inner=berth or (parent is not None and ask.attached),
                leader=leader if berth or ask.is_rank else None,
                tty=ask.launch.window is not None and not berth,
                kill_signal=ask.kill_signal,
                checkpoint_seconds=ask.checkpoint_seconds,
                cpus=ask.cpus,
                gpus=0 if launcher_only and not berth else ask.gpus,
                hosts=ask.hosts,
                restart=ask.restart,
                lease_seconds=float(lease) if lease and ask.restart else None,
            )
            for index, spec in enumerate(specs)
        ]

    def _check_room_for_job(self, user: User) -> None:
        most, tasks = self._reloader.config.jobs.per_user, self._registry.tasks
        if (
            len(tasks) >= most
            and len({task.job for task in tasks.values() if task.uid == user.uid and not task.ended}) >= most
        ):
            problem = f"{user.name} has {most} jobs that have not ended, which is the limit of jobs.per_user."
            raise SojournError(f"{problem} Nothing was started.", ErrorKind.REFUSED)

    def _new_specs(self, user: User, arguments: tuple[bytes, ...], count: int, job: str | None) -> list[TaskSpec]:
        network, known = self._reloader.config.network.addresses, self._registry.tasks
        promised = [spec for spec in self._allotted if spec.task not in known][-(network.num_addresses // 4) :]
        taken = {task.address for task in known.values() if not task.ended or task.checkpoints}
        taken |= {spec.address.partition("/")[0] for spec in promised}
        taken |= {str(network[-2]), *(address for docks in self._segments.docks.values() for address in docks)}
        segment = next((task.segment for task in self._registry.job(job or "")), None)
        segment = segment or self._segments.choose(user, self._reloader.config.network.fellows(user.name), promised)
        ids = known.keys() | {spec.task for spec in promised}
        job = job or submission.new_job_id({task.partition(".")[0] for task in ids}.union(*self._retired))
        first = 1 + max((int(task[len(job) + 1 :]) for task in ids if task.startswith(f"{job}.")), default=-1)
        if first + count > limits.MAX_JOB_TASKS:
            problem = f"{job} would pass the {limits.MAX_JOB_TASKS} tasks that a job can have in all its life."
            raise SojournError(f"{problem} Start the rest as another job.", ErrorKind.REFUSED)
        specs, command = [], submission.shown_command(arguments)
        fading = {
            task.address for task in known.values() if (task.ended_at or 0) > time.time() - 4 * limits.AFTERLIFE_SECONDS
        }
        taken |= fading if len(taken | fading) + count <= network.num_addresses - 3 else set()
        for index in range(first, first + count):
            address = submission.new_address(network, taken)
            taken.add(address.partition("/")[0])
            specs.append(TaskSpec(f"{job}.{index}", None, user, command, address, time.time(), segment=segment))
        return specs
