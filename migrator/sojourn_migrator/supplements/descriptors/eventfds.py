"""Carries the mode and the count of eventfds. CRIU drops the semaphore mode, and keeps only 32 bits of the count."""

import os
import re

from sojourn.model.record import Record
from sojourn_migrator.criu import image_names
from sojourn_migrator.linux import syscalls
from sojourn_migrator.supplements import criu_images
from sojourn_migrator.supplements.base import Descriptor, StoppedTask, Supplement, TaskProcesses
from sojourn_migrator.supplements.descriptors.open_files import by_open_file

_TARGET = b"anon_inode:[eventfd]"
# For this count, native/preload_descriptors.c creates an empty eventfd in semaphore mode.
_SEMAPHORE = 0xFFFFFFFF
_STATE = re.compile(r"^eventfd-count: *(\w+)$(?:.*^eventfd-semaphore: (\d))?", re.MULTILINE | re.DOTALL)


class SavedEventfd(Record, frozen=True):
    """Records the count and the mode of one eventfd."""

    pid: int
    fd: int
    count: int
    semaphore: bool


class Eventfds(Supplement[list[SavedEventfd]]):
    """Makes CRIU create the affected eventfds empty and in the right mode, and then writes their counts."""

    name = "eventfds"

    def inspect(self, task: TaskProcesses) -> str | None:
        for state in (_STATE.search(file.fdinfo()) for file in task.descriptors if file.target == _TARGET):
            if state and (state[2] == "1" or int(state[1], 16) >= _SEMAPHORE):
                return "it has an eventfd in semaphore mode, or with a large count"
        return None

    async def save(self, task: StoppedTask) -> list[SavedEventfd] | None:
        counters = (_counter(file) for file, *_ in by_open_file(task, _TARGET))
        return [counter for counter in counters if counter.semaphore or counter.count >= _SEMAPHORE] or None

    def patch(self, task: StoppedTask, saved: list[SavedEventfd]) -> None:
        ids = {pid: _file_ids(task, pid) for pid in {counter.pid for counter in saved}}
        counts = {ids[counter.pid][counter.fd]: _SEMAPHORE * counter.semaphore for counter in saved}
        with criu_images.edited_files(task) as files:
            for file in files:
                if file.id in counts:
                    file.efd.counter = counts[file.id]

    async def restore(self, task: StoppedTask, saved: list[SavedEventfd]) -> None:
        for counter in saved:
            if counter.count:
                with syscalls.borrowed_fd(counter.pid, counter.fd) as fd:
                    os.eventfd_write(fd, counter.count)


def _counter(file: Descriptor) -> SavedEventfd:
    state = _STATE.search(file.fdinfo())
    assert state is not None
    count = int(state[1], 16)
    if state[2]:
        return SavedEventfd(file.pid, file.fd, count, state[2] == "1")
    with syscalls.borrowed_fd(file.pid, file.fd) as fd:
        return SavedEventfd(file.pid, file.fd, count, is_semaphore(fd, count))


def is_semaphore(fd: int, count: int) -> bool:
    """Return whether an eventfd is in semaphore mode, and leave its count as it was.

    Before Linux 6.5 only a read shows the mode: it takes 1 from a semaphore, and the whole count otherwise.
    """
    if added := max(0, 2 - count):
        os.eventfd_write(fd, added)
    taken = os.eventfd_read(fd)
    if taken < added:
        os.eventfd_read(fd)
    elif taken > added:
        os.eventfd_write(fd, taken - added)
    return taken == 1


def _file_ids(task: StoppedTask, pid: int) -> dict[int, int]:
    """Return CRIU's id of the open file behind each descriptor of a process."""
    (ids,) = criu_images.read_entries(task, f"ids-{pid}.img", task.criu.module("images.core_pb2").task_kobj_ids_entry)
    fdinfo_entry = task.criu.module(image_names.FILES_FORMAT).fdinfo_entry
    return {entry.fd: entry.id for entry in criu_images.read_entries(task, f"fdinfo-{ids.files_id}.img", fdinfo_entry)}
