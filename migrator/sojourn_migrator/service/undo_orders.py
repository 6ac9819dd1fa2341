"""Does a host's part for jobs' undo logs: carries out the balancer's orders, and reports changes that no log has."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from weakref import WeakKeyDictionary, WeakSet

from sojourn.background import spawn
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import commands, orders
from sojourn.model.undo import JobUndo, UndoReport
from sojourn.rpc.polling import PolledOperations
from sojourn_migrator.home import server_processes
from sojourn_migrator.host.user_access import UserAccess
from sojourn_migrator.inspection.user_helper import UserHelper
from sojourn_migrator.linux import share_caches
from sojourn_migrator.messages import keeper, user_helper
from sojourn_migrator.messages.file_view import FileView, PathKind
from sojourn_migrator.move.context import MoveContext
from sojourn_migrator.refusal import display_path
from sojourn_migrator.tasks.task import Task

# An undo that the balancer no longer waits for is ended, since the balancer may by now have asked another host.
_PATIENCE_SECONDS = 5.0
_LONGEST_SECONDS = 6 * 3600.0  # for one file system
_REPORT_SECONDS = 1.0


class UndoOrders:
    """The home can reach all of a job's log. Any other host can if the whole log is on shares that it has too."""

    def __init__(self, context: MoveContext, access: UserAccess) -> None:
        self._context, self._host, self._access = context, context.tasks.host, access
        self._operations = PolledOperations(f"The migrator on {self._host}", _PATIENCE_SECONDS)

    async def put_back(self, _: object, order: orders.PutFilesBack) -> UndoReport | None:
        async def each(helper: UserHelper, *, check_only: bool) -> UndoReport:
            report = UndoReport()
            for folder in order.log.folders:
                request = user_helper.PutFilesBack(folder, order.mark, order.choice, check_only)
                report += await helper.call(request, _LONGEST_SECONDS)
            return report

        async def work() -> UndoReport:
            async with self._helper_for(order.job, order.log) as helper:
                # An obstacle on one file system must leave the others untouched too.
                must_check = order.check_only or len(order.log.folders) > 1
                if must_check and ((report := await each(helper, check_only=True)).obstacles or order.check_only):
                    return report
                return await each(helper, check_only=False)

        return await self._operations.poll(order.operation.token, order.operation.is_repeat, work)

    async def tidy(self, _: object, order: orders.TidyUndoLog) -> bool | None:
        async def work() -> bool:
            async with self._helper_for(order.job, order.log) as helper:
                for folder in order.log.folders:
                    request = user_helper.TidyUndoFolder(folder, order.has_checkpoints, order.has_expired)
                    await helper.call(request, _LONGEST_SECONDS)
            return True

        return await self._operations.poll(order.operation.token, order.operation.is_repeat, work)

    async def run(self) -> None:
        """Tell the balancer of each task that writes in a system folder, since no server sees such a change."""
        reported = WeakSet[Task]()
        clean_rests = WeakKeyDictionary[Task, float]()  # `woken_at` of each resting task that has written nothing
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            for task in [one for one in self._context.tasks.unended.values() if one.spec.undo and one not in reported]:
                woken_at, was_resting = task.woken_at, task.is_resting
                if task.handle.has_keeper and not task.frozen and clean_rests.get(task) != woken_at:
                    with suppress(SojournError):
                        if await self._report_host_writes(task):
                            reported.add(task)
                        elif was_resting:
                            clean_rests[task] = woken_at

    async def _report_host_writes(self, task: Task) -> bool:
        assert task.spec.home is not None
        for write in (await task.handle.call(keeper.GetHostWrites()))[:1]:
            problem = f"It has changed {display_path(write.path)} on {write.host}, and system folders have no undo log."
            request = commands.RegisterUndoFolder(task.id, task.spec.home, None, problem)
            await self._context.transport.ask_balancer(request, _REPORT_SECONDS, task.spec.user)
            return True
        return False

    @asynccontextmanager
    async def _helper_for(self, job: str, log: JobUndo) -> AsyncIterator[UserHelper]:
        if log.home.host != self._host:
            denial = spawn(self._access.refusal(log.user))
            view = FileView(
                log.home, self._host, None, await self._context.homes.shares(log.home, log.user, lambda: denial)
            )
            if await denial or any(view.kind(folder.path) is not PathKind.SHARED for folder in log.folders):
                raise SojournError(f"{self._host} does not have the files of {job}.", ErrorKind.ELSEWHERE)
        await server_processes.end_job(job)
        await share_caches.drop_cached_names()
        with closing(UserHelper(log.user, self._host)) as helper:
            try:
                await helper.start()
                yield helper
            except BaseException:
                helper.kill()
                raise
