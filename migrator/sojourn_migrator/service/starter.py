"""Starts tasks on this host: builds a pod, takes the files of `--copy-in`, and runs the command."""

import asyncio
import logging
import os
import time
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from sojourn.errors import ACCESS_DENIED, ErrorKind, SojournError, explain
from sojourn.messages import orders, task_requests
from sojourn.model.record import User
from sojourn.model.tasks import Launch, TaskInfo
from sojourn_migrator.home import control, served_files, support
from sojourn_migrator.host.admission import Admission
from sojourn_migrator.lifecycle import task as lifecycle
from sojourn_migrator.messages import keeper
from sojourn_migrator.messages.file_view import FileView
from sojourn_migrator.messages.run_figures import RunFigures
from sojourn_migrator.move.context import MoveContext
from sojourn_migrator.own_folders import image
from sojourn_migrator.refusal import Refusal, display_path
from sojourn_migrator.service.copy_in import CopyInWriter
from sojourn_migrator.tasks import gpus
from sojourn_migrator.tasks.handle import new_pod_name
from sojourn_migrator.tasks.task import Task

log = logging.getLogger(__name__)


async def _require_servers(task: Task, view: FileView, launch: Launch) -> None:
    """Leave a job in the queue for as long as a server that has its working folder or its streams' files is silent."""
    names = (files.input, files.output, files.error) if (files := launch.redirections) else ()
    paths = (launch.folder, *(os.path.normpath(os.path.join(launch.folder, name)) for name in names if name))
    for server in filter(None, set(map(view.server_of, paths))):
        try:
            await served_files.reach(task.handle.folder, view, server)
        except Refusal:
            silent = f"The server of the job's files on {server}" if server == view.host else f"The job's home {server}"
            problem = f"{silent} does not answer. {task.home_problem}"
            raise SojournError(problem.strip(), ErrorKind.ELSEWHERE) from None


class TaskStarter:
    """Carries out the balancer's orders to start a task, and the requests that a staged task takes."""

    def __init__(self, context: MoveContext, admission: Admission) -> None:
        self._tasks, self._heartbeat, self._homes = context.tasks, context.heartbeat, context.homes
        self._admission, self._host = admission, context.tasks.host
        self._copy_ins: WeakKeyDictionary[Task, tuple[CopyInWriter, asyncio.Lock]] = WeakKeyDictionary()

    async def start(self, _: object, order: orders.StartTask) -> TaskInfo:
        """Start the task. An error of the kind ELSEWHERE means that the balancer's plan was out of date."""
        tasks, spec, gpu_count = self._tasks, order.spec, self._admission.gpu_count
        if order.on_submit_host:
            spec = spec.with_default_submit_host(self._host)
        if (files := order.launch.redirections) and not spec.is_rsh_slot:
            folder, names = order.launch.folder, (files.output, files.error)
            output, errors = (display_path(os.path.join(folder, name)) if name else None for name in names)
            spec = replace(spec, output_file=output, error_file=errors)
        if tasks.has_copy(spec.task):
            raise SojournError(f"{self._host} already has a task {spec.task}.", ErrorKind.ELSEWHERE)
        if spec.undo and (problem := support.problem()):
            options = "A job with --restart or --checkpoint-every needs FUSE"
            raise SojournError(f"{options}, which {self._host} lacks. {problem}")
        if order.probe and not order.on_submit_host:  # The balancer then starts the job where it was typed.
            raise SojournError(f"{self._host} cannot show the files of a job that version 0.1.0 has submitted.")
        for reason in self._admission.refusals(spec):
            raise SojournError(reason.message, ErrorKind.ELSEWHERE)
        if len(given := tuple(sorted(set(range(gpu_count)) - tasks.gpus_in_use())[: spec.gpus])) < spec.gpus:
            raise SojournError(f"{self._host} has only {len(given)} GPUs free.", ErrorKind.ELSEWHERE)
        state = lifecycle.State(spec, new_pod_name(spec.task), order.epoch, gpus=given, rewind=order.rewind)
        state = replace(state, undo_mark=spec.undo.first_mark if spec.undo else 0, lost_cpu_seconds=order.cpu_seconds)
        figures = RunFigures(order.began_at, peak_memory_bytes=order.peak_memory_bytes)
        try:
            task = await tasks.reserve(replace(state, command_pending=order.staged, figures=figures))
        except OSError as error:
            raise SojournError(f"{explain(error)} (on {self._host}).", ErrorKind.HOST_FAILED) from None
        launch = gpus.with_visible_devices(order.launch, given) if gpu_count else order.launch
        if spec.is_rsh_slot:  # Its streams and its exit status belong to the `rsh` that gives it a command.
            launch = replace(launch, redirections=None, ends_with_first=False)
        access = asyncio.ensure_future(self._admission.access.refusal(spec.user))  # The build takes longer.
        is_built = False
        try:
            if order.names:
                tasks.environment.hosts_files.update(order.names)
            blocked = gpus.blocked_devices(gpu_count, given)
            own_image = image.empty(tasks.environment.config.files.size_limit)
            await control.end_given_up_sessions(spec, order.epoch)
            view = await self._homes.view_for(spec, lambda: access, state.marks)
            await task.handle.build(spec, first=True, blocked_devices=blocked, own_image=own_image, view=view)
            is_built = True
            self._homes.watch(task)
            if refusal := await access:
                raise SojournError(refusal.message, ErrorKind(refusal.code))
            if view:
                await _require_servers(task, view, launch)
            if launch.files:
                await asyncio.to_thread(CopyInWriter(task, tasks.environment).write_all, launch.files)
            wrapper = tasks.environment.config.jobs.wrapper
            await task.handle.call(keeper.StartCommand(replace(launch, files=()), order.staged, wrapper, figures))
        except (SojournError, OSError) as error:
            cause = error if isinstance(error, SojournError) else SojournError(explain(error))
            if failure := self._failure(task, cause):
                if failure.kind is ErrorKind.FAILED and (cause.is_unanswered or not is_built):
                    failure.kind = ErrorKind.HOST_FAILED
                await tasks.discard(task)
                raise failure from None
        await tasks.admit(task)
        log.info("Started %s for %s.", task.id, spec.user.name)
        info = tasks.info(task)
        await self._heartbeat.flush()
        return info

    async def copy_in(self, user: User, request: task_requests.CopyIn) -> None:
        writer, lock = self._copy_in(task := self._tasks.task_for(request.task, user))
        async with lock:
            if not task.state.command_pending or task.state.ended_at is not None:
                raise SojournError(f"{task.id} is no longer waiting for files.", ErrorKind.REFUSED)
            task.client_seen_at = time.monotonic()
            await asyncio.to_thread(writer.write, request)

    async def release(self, _: object, order: orders.ReleaseStaged) -> None:
        """Run the command of a staged task, or discard the task if the order withdraws it."""
        task = self._tasks.admitted.get(order.task)
        if order.withdraw:
            if task and task.idle.is_set():
                await self._tasks.discard(task)
        elif task is None or (task.state.command_pending and task.state.ended_at is not None):
            raise SojournError(f"{order.task} no longer waits on {self._host}.")
        elif task.state.command_pending:
            await self._begin(task)
        await self._heartbeat.flush()

    async def run_in_rsh_slot(self, user: User, request: task_requests.RunInRshSlot) -> None:
        task = self._tasks.task_for(request.task, user)
        if not (task.spec.is_rsh_slot and task.state.ended_at is None and await self._begin(task, request.arguments)):
            raise SojournError(f"{task.id} is not free for a command.", ErrorKind.REFUSED)

    async def _begin(self, task: Task, arguments: tuple[bytes, ...] = ()) -> bool:
        """Run a staged task's command. Return False if it has been run before."""
        writer, lock = self._copy_in(task)
        async with lock:
            if pending := task.state.command_pending:
                task.client_seen_at = time.monotonic()
                await asyncio.to_thread(writer.finish)
                try:
                    await task.handle.call(keeper.StartStaged(arguments))
                except SojournError as error:
                    if error.is_unanswered and task.handle.has_keeper:  # It is only slow, so the caller asks again.
                        raise SojournError(f"{explain(error)} (on {self._host}).", ErrorKind.UNKNOWN) from None
                    if failure := self._failure(task, error):
                        raise failure from None
                await self._tasks.apply(task, lifecycle.CommandBegan())
        return pending

    def _failure(self, task: Task, error: SojournError) -> SojournError | None:
        """Return the error to report, or None if the command ran, and ended before its keeper could answer."""
        if error.is_unanswered and task.handle.exit_record():
            return None
        if error.kind in ACCESS_DENIED:  # This message names the host already.
            return error
        kind = ErrorKind.FAILED if error.is_unanswered else error.kind
        return SojournError(f"{explain(error)} (on {self._host}).", kind)

    def _copy_in(self, task: Task) -> tuple[CopyInWriter, asyncio.Lock]:
        return self._copy_ins.setdefault(task, (CopyInWriter(task, self._tasks.environment), asyncio.Lock()))
