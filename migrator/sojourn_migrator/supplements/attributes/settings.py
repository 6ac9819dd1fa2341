"""Carries the settings in setting_table.py, and refuses those that cannot be carried."""

import os
from collections.abc import Iterator

from sojourn.errors import SojournError
from sojourn.model.record import Record
from sojourn_migrator.linux.remote_syscalls import Syscall
from sojourn_migrator.supplements.attributes import setting_table
from sojourn_migrator.supplements.attributes.setting_table import CallTemplate, Setting, Value
from sojourn_migrator.supplements.base import KERNEL_STATE, StoppedTask, Supplement, TaskProcesses

_TILES = 3 << 17  # AMX's two parts of the XSAVE area


class SavedSetting(Record, frozen=True):
    """Records the value of one setting in one thread."""

    setting: str
    pid: int
    thread: int
    value: Value


class Settings(Supplement[list[SavedSetting]]):
    """Saves every setting that differs from its default, and sets it again in the copy."""

    name = "settings"

    def inspect(self, task: TaskProcesses) -> str | None:
        _check_policies(task)
        for setting, thread in _settings_by_thread(task):
            if setting.from_outside and setting.from_outside(task, thread) is not None:
                if not setting.write:
                    task.require_x86(task.threads[thread], f"has its own {setting.name}")
                return f"it has its own {setting.name}"
        return None

    async def save(self, task: StoppedTask) -> list[SavedSetting] | None:
        _check_policies(task)
        injectable, found, queries = task.injectable_threads, list[tuple[Setting, int, Value]](), []
        for setting, thread in _settings_by_thread(task):
            value = setting.from_outside(task, thread) if setting.from_outside else None
            if value is not None and not setting.write:
                task.require_x86(task.threads[thread], f"has its own {setting.name}")
            if setting.query and thread in injectable and (value is not None or not setting.from_outside):
                queries.append((setting, setting.query, _call(injectable[thread], thread, setting.query.template)))
            elif value is not None:
                found.append((setting, thread, value))
        results = await task.tracer.calls(call for _, _, call in queries)
        for (setting, query, call), result in zip(queries, results, strict=True):
            answer = b"".join(buffer for buffer in call.arguments if isinstance(buffer, bytearray))
            if (value := query.decode(result, answer)) is not None:
                found.append((setting, call.thread, value))
        for setting, thread, _ in found:
            if not (setting.write or setting.setter):
                problem = f"has its own {setting.name}, which Sojourn cannot carry."
                remedy = "The task can move once that has ended."
                raise task.refusal(KERNEL_STATE, task.threads[thread], f"{problem} {remedy}")
            if setting.name == setting_table.AMX:
                await _check_amx_unused(task, thread)
        saved = [SavedSetting(setting.name, task.threads[thread], thread, value) for setting, thread, value in found]
        return saved or None

    async def restore(self, task: StoppedTask, saved: list[SavedSetting]) -> None:
        for name in {entry.setting for entry in saved} - {setting.name for setting in setting_table.TABLE}:
            raise SojournError(f"The Sojourn on the destination is too old to restore the task's {name}")
        for setting in setting_table.TABLE:
            if not (entries := [entry for entry in saved if entry.setting == setting.name]):
                continue
            try:
                if setting.write:
                    for entry in entries:
                        setting.write(entry.thread, entry.value)
                if setting.setter:
                    calls = (_call(entry.pid, entry.thread, setting.setter(entry.value)) for entry in entries)
                    for result in await task.tracer.calls(calls):
                        if result < 0 and -result not in setting.harmless_errors:
                            raise OSError(-result, os.strerror(-result))
            except OSError as error:
                problem = f"The destination does not grant the task its {setting.name} ({error.strerror})."
                raise SojournError(f"{problem} Choose another host") from None


def _settings_by_thread(task: TaskProcesses) -> Iterator[tuple[Setting, int]]:
    for thread in task.statuses:
        is_first = task.threads[thread] == thread
        yield from ((setting, thread) for setting in setting_table.TABLE if setting.is_per_thread or is_first)


def _call(pid: int, thread: int, template: CallTemplate) -> Syscall:
    arguments = (bytearray(argument) if isinstance(argument, bytearray) else argument for argument in template[1:])
    return Syscall(pid, thread, template[0], tuple(arguments))


def _check_policies(task: TaskProcesses) -> None:
    for thread, pid in task.threads.items():
        policy = setting_table.scheduling_of(thread)[1]
        if policy not in setting_table.FAIR_POLICIES + setting_table.REAL_TIME_POLICIES:
            name = {6: "SCHED_DEADLINE", 7: "SCHED_EXT"}.get(policy, f"the scheduling policy {policy}")
            problem = f"runs under {name}, which CRIU cannot restore."
            raise task.refusal(KERNEL_STATE, pid, f"{problem} The task can move once it has another policy.")


async def _check_amx_unused(task: StoppedTask, pid: int) -> None:
    threads = [thread for thread, process in task.threads.items() if process == pid]
    if any(state.in_use & _TILES for state in (await task.tracer.xsave_states(threads)).values()):
        raise task.transient_refusal(pid, "is computing in AMX's registers, which CRIU does not restore")
