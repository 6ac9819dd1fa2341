"""Carries POSIX message queues, which CRIU can neither save nor reopen.

The task's descriptors are never touched, and CRIU records each as an external file. On the destination, the keeper
creates the queues first, and CRIU opens them through symbolic links among the images.
"""

import asyncio
import ctypes
import errno
import os
import re
import resource
import stat
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from msgspec.structs import replace

from sojourn.model.reasons import Reason
from sojourn.model.record import Record
from sojourn.system.libc import checked, libc, syscall
from sojourn.text import MIB
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.message_queues import MQUEUE_MAGIC, is_queue
from sojourn_migrator.refusal import REMEDY_CLOSE, Refusal, display_path
from sojourn_migrator.supplements import criu_images
from sojourn_migrator.supplements.base import Descriptor, StoppedTask, Supplement, TaskProcesses
from sojourn_migrator.supplements.ipc import mq_notify, namespace
from sojourn_migrator.supplements.ipc.mq_notify import CODE, NotifyRequest

# These limits are for all queues together. Each message counts with its queue's maximum size.
MAX_MESSAGES, MAX_BYTES = 65_536, 64 * MIB
_CLOEXEC, _CREATE = 1, 6
_ATTRIBUTES = struct.Struct("4l32x")  # `mq_attr`: flags, capacity, maximum size, current count
_OPEN = os.O_RDWR | os.O_NONBLOCK | os.O_CLOEXEC


class PosixQueue(Record, frozen=True):
    """Records a POSIX message queue, with its attributes and messages."""

    name: bytes
    unlinked: bool
    uid: int
    gid: int
    mode: int
    times_ns: tuple[int, int]  # the times of the last access and the last modification
    capacity: int
    message_bytes: int
    messages: list[tuple[int, bytes]]  # pairs of a priority and a message, in the order of delivery
    external: list[str]  # the names under which CRIU records the queue's open files
    notification: NotifyRequest | None = None


class _OpenQueue(NamedTuple):
    """Holds a queue that this process has opened, with the task's descriptors of it."""

    fd: int  # this process's descriptor
    name: bytes
    status: os.stat_result
    descriptors: list[Descriptor]


class PosixQueues(Supplement[list[PosixQueue]]):
    """Saves every queue of the task's IPC namespace, and creates the queues again on the destination."""

    name = "posix-message-queues"

    def __init__(self) -> None:
        self._keeper_fds = ExitStack()  # An unlinked queue exists only while it is open.

    def inspect(self, task: TaskProcesses) -> str | None:
        with ExitStack() as opened:
            for found in (queues := _find(task, opened)):
                mq_notify.find(task, found.fd, found.descriptors)
        return "it has a POSIX message queue" if queues else None

    async def save(self, task: StoppedTask) -> list[PosixQueue] | None:
        opened = ExitStack()
        try:
            queues = [await _save(task, found) for found in _find(task, opened)]
        finally:
            # Releasing the mount waits for an RCU grace period, so it is left until after the freeze.
            asyncio.get_running_loop().call_later(1.0, opened.close)
        task.external.extend(name for queue in queues for name in queue.external)
        return queues or None

    def patch(self, task: StoppedTask, saved: list[PosixQueue]) -> None:
        links = {name: _link(task, index) for index, queue in enumerate(saved) for name in queue.external}
        if not links:
            return
        with criu_images.edited_files(task) as files:
            for file in files:
                if file.reg.ext and file.reg.name in links:
                    file.reg.name = f"/proc/1/cwd/{links[file.reg.name]}"  # The keeper is PID 1 of the pod.
                    file.reg.ClearField("ext")

    async def after_namespaces(self, task: StoppedTask, saved: list[PosixQueue]) -> None:
        # The unlinked queues come first, because a newer queue may have taken the name of one.
        for index, queue in sorted(enumerate(saved), key=lambda entry: not entry[1].unlinked):
            with namespace.entered(task.pids[0]):
                self._keeper_fds.callback(os.close, fd := _create(queue, task.spec.user.uid))
                if queue.unlinked:
                    checked(libc.mq_unlink(b"/" + queue.name), "mq_unlink")
            os.fchown(fd, queue.uid, queue.gid)
            os.fchmod(fd, queue.mode)
            _fill(fd, queue.messages, queue.times_ns)
            os.symlink(f"/proc/1/fd/{fd}", _link(task, index))

    async def restore(self, task: StoppedTask, saved: list[PosixQueue]) -> None:
        self._keeper_fds.close()
        for queue in saved:
            if queue.notification:
                await mq_notify.register(task, queue.notification)


def _link(task: StoppedTask, index: int) -> str:
    return f"{task.images}/message-queue-{index}"


def _find(task: TaskProcesses, opened: ExitStack) -> list[_OpenQueue]:
    """Open every queue of the task, or raise `Refusal`."""
    descriptors = [file for file in task.descriptors if is_queue(file.link, file.target)]
    if not task.isolation.has_own_ipc:
        for file in descriptors:
            problem = f"has this host's message queue {display_path(file.target)} open."
            raise task.refusal(CODE, file.pid, f"{problem} Start it with `sojourn run`.")
        return []
    if (folder := _mount(task.root)) is None:
        return []
    opened.callback(os.close, folder)
    found: dict[int, _OpenQueue] = {}

    def add(path: bytes, name: bytes) -> _OpenQueue:
        if (status := os.stat(path, dir_fd=folder)).st_ino not in found:
            opened.callback(os.close, fd := os.open(path, _OPEN, dir_fd=folder))
            found[status.st_ino] = _OpenQueue(fd, name, status, [])
        return found[status.st_ino]

    links = {}
    for file in descriptors:  # Check every descriptor first, because opening a queue would break a lease on it.
        # A running task may put any file under this number, so only the file that has been checked is opened.
        try:
            opened.callback(os.close, reference := os.open(file.link, os.O_PATH))
        except FileNotFoundError:
            continue
        if syscalls.file_system(link := f"/proc/self/fd/{reference}") != MQUEUE_MAGIC:
            continue
        links[file] = link
        if os.fstat(reference).st_dev != os.fstat(folder).st_dev or "LEASE" in file.fdinfo():
            problem = f"has the message queue {display_path(file.target)} open"
            raise task.refusal(CODE, file.pid, f"{problem}, which is not the task's own or has a lease. {REMEDY_CLOSE}")
    for name in os.listdir(b"/proc/self/fd/%d" % folder):
        with suppress(FileNotFoundError):  # A running task may remove a queue meanwhile.
            add(name, name)
    for file, link in links.items():
        add(link.encode(), file.target[1:].removesuffix(syscalls.DELETED)).descriptors.append(file)
    _check_size([_attributes(queue.fd) for queue in found.values()])
    return list(found.values())


def _check_size(queues: list[tuple[int, int, int]]) -> None:
    total_bytes = sum(size * count for _, size, count in queues)
    if sum(count for _, _, count in queues) > MAX_MESSAGES or total_bytes > MAX_BYTES:
        problem = f"Its message queues hold over {MAX_MESSAGES} messages or {MAX_BYTES // MIB} MiB."
        raise Refusal([Reason(CODE, f"{problem} The task can move once it has read some.")])


def _mount(pid: int) -> int | None:
    """Open the folder of a process's queues, in a detached mount. Return None if the kernel has no POSIX queues."""
    kind = ctypes.create_string_buffer(b"mqueue")
    try:
        with namespace.entered(pid):
            context = syscall("fsopen", ctypes.addressof(kind), _CLOEXEC)
    except OSError as error:
        if error.errno == errno.ENODEV:
            return None
        raise
    try:
        syscall("fsconfig", context, _CREATE, 0, 0, 0)
        return syscall("fsmount", context, _CLOEXEC, 0)
    finally:
        os.close(context)


def _attributes(fd: int) -> tuple[int, int, int]:
    """Return a queue's capacity, its maximum message size, and the number of messages that it holds."""
    buffer = ctypes.create_string_buffer(_ATTRIBUTES.size)
    checked(libc.mq_getattr(fd, buffer), "mq_getattr")
    return _ATTRIBUTES.unpack(buffer.raw)[1:]


async def _save(task: StoppedTask, found: _OpenQueue) -> PosixQueue:
    if not (request := mq_notify.find(task, found.fd, found.descriptors)):
        return _read(found, notifies=False)
    await mq_notify.check(task, request)
    queue = _read(found, notifies=True)
    await mq_notify.register(task, request := await mq_notify.with_value(task, request))
    return replace(queue, notification=request)


def _read(found: _OpenQueue, *, notifies: bool) -> PosixQueue:
    """Read a queue. A message can be read only by receiving it, so all are received and sent back at once.

    CRIU keeps the task stopped meanwhile. With `notifies`, this also triggers the queue's mq_notify request.
    """
    (capacity, size, count), status, messages = _attributes(found.fd), found.status, list[tuple[int, bytes]]()
    buffer, priority = ctypes.create_string_buffer(size), ctypes.c_uint()
    times_ns = status.st_atime_ns, status.st_mtime_ns
    try:
        for _ in range(count):
            length = checked(libc.mq_receive(found.fd, buffer, size, ctypes.byref(priority)), "mq_receive")
            messages.append((priority.value, ctypes.string_at(buffer, length)))
        if notifies:  # The first message in an empty queue triggers the request.
            checked(libc.mq_send(found.fd, b"", 0, 0), "mq_send")
            checked(libc.mq_receive(found.fd, buffer, size, None), "mq_receive")
    finally:
        _fill(found.fd, messages, times_ns)
    mounts = {int(mount) for file in found.descriptors for mount in re.findall(r"^mnt_id:\t(\d+)", file.fdinfo(), re.M)}
    external = [f"file[{mount:x}:{status.st_ino:x}]" for mount in mounts]
    owner = status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)
    return PosixQueue(found.name, not status.st_nlink, *owner, times_ns, capacity, size, messages, external)


def _fill(fd: int, messages: list[tuple[int, bytes]], times_ns: tuple[int, int]) -> None:
    for priority, data in messages:
        checked(libc.mq_send(fd, data, len(data), priority), "mq_send")
    os.utime(fd, ns=times_ns)


def _create(queue: PosixQueue, uid: int) -> int:
    """Create a queue, charged to the user's RLIMIT_MSGQUEUE, or to root's if the user's is used up."""
    attributes = _ATTRIBUTES.pack(0, queue.capacity, queue.message_bytes, 0)
    for payer in (uid, 0):
        with _charged_to(payer):
            fd: int = libc.mq_open(b"/" + queue.name, _OPEN | os.O_CREAT | os.O_EXCL, 0o600, attributes)
        if fd >= 0 or ctypes.get_errno() != errno.EMFILE:
            break
    return checked(fd, f"the message queue /{display_path(queue.name)}")


@contextmanager
def _charged_to(uid: int) -> Iterator[None]:
    """Run the block with this real uid, to which the kernel charges a new queue, and with no limit if possible."""
    limits = resource.getrlimit(resource.RLIMIT_MSGQUEUE)
    with suppress(ValueError):  # Raising the limit needs CAP_SYS_RESOURCE.
        resource.setrlimit(resource.RLIMIT_MSGQUEUE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    os.setresuid(uid, -1, -1)
    try:
        yield
    finally:
        os.setresuid(0, -1, -1)
        resource.setrlimit(resource.RLIMIT_MSGQUEUE, limits)
