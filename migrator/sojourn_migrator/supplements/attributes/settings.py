"""Carries the settings in setting_table.py, and refuses those that cannot be carried."""

import os
from collections.abc import Iterator

from sojourn.errors import SojournError
from sojourn.model.record import Record
from sojourn_migrator.linux.remote_syscalls import Syscall
from sojourn_migrator.supplements.attributes import setting_table
from sojourn_migrator.supplements.attributes.setting_table import Setting, Value, Words
from sojourn_migrator.supplements.base import UNCARRIED, Processes, Stopped, Supplement

_TILES = 3 << 17  # AMX's two parts of the XSAVE area


class SavedSetting(Record, frozen=True):
    setting: str
    pid: int
    thread: int
    value: Value


class Settings(Supplement[list[SavedSetting]]):
    name = "settings"

    def look(self, task: Processes) -> str | None:
        _check_policies(task)
        for setting, thread in _settings_by_thread(task):
            if setting.shown and setting.shown(task, thread) is not None:
                if not setting.write:
                    task.require_x86(task.threads[thread], f"has its own {setting.name}")
                return f"it has its own {setting.name}"
        return None

    async def save(self, task: Stopped) -> list[SavedSetting] | None:
        _check_policies(task)
        reachable, found, asked = task.injectable_threads, list[tuple[Setting, int, Value]](), []
        for setting, thread in _settings_by_thread(task):
            value = setting.shown(task, thread) if setting.shown else None
            if value is not None and not setting.write:
                task.require_x86(task.threads[thread], f"has its own {setting.name}")
            if setting.question and thread in reachable and (value is not None or not setting.shown):
                asked.append((setting, setting.question, _call(reachable[thread], thread, setting.question.words)))
            elif value is not None:
                found.append((setting, thread, value))
        results = await task.tracer.calls(call for _, _, call in asked)
        for (setting, question, call), result in zip(asked, results, strict=True):
            answer = b"".join(place for place in call.arguments if isinstance(place, bytearray))
            if (value := question.value(result, answer)) is not None:
                found.append((setting, call.thread, value))
        for setting, thread, _ in found:
            if not (setting.write or setting.setter):
                problem = f"has its own {setting.name}, which Sojourn cannot carry."
                raise task.refusal(UNCARRIED, task.threads[thread], f"{problem} The task can move once that has ended.")
            if setting.name == setting_table.AMX:
                await _check_tiles(task, thread)
        saved = [SavedSetting(setting.name, task.threads[thread], thread, value) for setting, thread, value in found]
        return saved or None

    async def restore(self, task: Stopped, saved: list[SavedSetting]) -> None:
        for name in {held.setting for held in saved} - {setting.name for setting in setting_table.TABLE}:
            raise SojournError(f"The Sojourn on the destination is too old to restore the task's {name}")
        for setting in setting_table.TABLE:
            if not (holders := [held for held in saved if held.setting == setting.name]):
                continue
            try:
                if setting.write:
                    for held in holders:
                        setting.write(held.thread, held.value)
                if setting.setter:
                    calls = (_call(held.pid, held.thread, setting.setter(held.value)) for held in holders)
                    for result in await task.tracer.calls(calls):
                        if result < 0 and -result not in setting.harmless_errors:
                            raise OSError(-result, os.strerror(-result))
            except OSError as error:
                problem = f"The destination does not grant the task its {setting.name} ({error.strerror})."
                raise SojournError(f"{problem} Choose another host") from None


def _settings_by_thread(task: Processes) -> Iterator[tuple[Setting, int]]:
    for thread in task.statuses:
        is_first = task.threads[thread] == thread
        yield from ((setting, thread) for setting in setting_table.TABLE if setting.of_thread or is_first)


def _call(pid: int, thread: int, words: Words) -> Syscall:
    arguments = (bytearray(word) if isinstance(word, bytearray) else word for word in words[1:])
    return Syscall(pid, thread, words[0], tuple(arguments))


def _check_policies(task: Processes) -> None:
    for thread, pid in task.threads.items():
        policy = setting_table.scheduling_of(thread)[1]
        if policy not in setting_table.FAIR_POLICIES + setting_table.REAL_TIME_POLICIES:
            name = {6: "SCHED_DEADLINE", 7: "SCHED_EXT"}.get(policy, f"the scheduling policy {policy}")
            problem = f"runs under {name}, which CRIU cannot restore."
            raise task.refusal(UNCARRIED, pid, f"{problem} The task can move once it has another policy.")


async def _check_tiles(task: Stopped, pid: int) -> None:
    threads = [thread for thread, process in task.threads.items() if process == pid]
    if any(extended.in_use & _TILES for extended in (await task.tracer.xsave_states(threads)).values()):
        raise task.transient_refusal(pid, "is computing in AMX's registers, which CRIU does not restore")
