"""The moves of the self-test: takes a task from pod to pod, once with each dirty-page tracker that this host has.

Each move uses the migrator's own code for the inspection, pre-copy, the dump, the page stream and the restore. The pods
have cgroups, a folder and a network namespace of their own, so a running migrator does not see them. They get no image
for their own folders, because its loop device could take the number that an arriving task needs.

This module is a program. It reads a `CriuInstallation` from its input, and prints what it has done.
"""

import asyncio
import os
import secrets
import shutil
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from pathlib import Path

import msgspec

from sojourn.config.paths import STATE_FOLDER
from sojourn.config.schema import Config, LocalSection, MovesSection
from sojourn.errors import SojournError, explain
from sojourn.model.move_estimate import MoveParameters
from sojourn.model.record import User
from sojourn.model.tasks import Launch, TaskSpec
from sojourn_migrator.admin.criu_selftest import FOLDER_PREFIX, cgroup_of
from sojourn_migrator.criu.installation import CriuInstallation
from sojourn_migrator.dump import patch_file_images
from sojourn_migrator.dump.dumper import Dumper
from sojourn_migrator.dump.precopy import PreCopy, Send
from sojourn_migrator.lifecycle.task import State
from sojourn_migrator.linux import syscalls
from sojourn_migrator.messages import keeper
from sojourn_migrator.native import programs
from sojourn_migrator.network.hosts_file import HostsFiles
from sojourn_migrator.network.overlay import Overlay
from sojourn_migrator.refusal import Refusal
from sojourn_migrator.storage import spool
from sojourn_migrator.storage.journal import JournalEntry
from sojourn_migrator.stream import tcp_connection
from sojourn_migrator.stream.checksum_sink import ChecksumSink
from sojourn_migrator.stream.packer import Packer, patched_images
from sojourn_migrator.stream.unpacker import Unpacker
from sojourn_migrator.tasks.environment import PodEnvironment
from sojourn_migrator.tasks.handle import new_pod_name
from sojourn_migrator.tasks.pod import Pod
from sojourn_migrator.tasks.task import Task
from sojourn_migrator.tasks.vacate_deadline import VacateDeadline

_SECONDS = 120.0
# Most tasks are not root's, and only on x86-64 can one of root's move at all.
_SPEC = TaskSpec("trial.0", None, User(65534, 65534, (), "nobody"), (), "192.0.2.2/24", 0.0)


class MovingProgram:
    """Runs a program that prints a dot at its start and for each byte of input, and moves it to new pods."""

    def __init__(self, environment: PodEnvironment, pods: AsyncExitStack) -> None:
        """The pods are destroyed when `pods` is closed."""
        self._environment, self._pods, self._steps = environment, pods, 0

    async def start(self, program: Path) -> None:
        self.pod = await self._build_pod(first=True)
        Path(shutil.copy(program, self.pod.folder / "own")).chmod(0o755)
        command = (os.fsencode(f"{keeper.SUPPORT_FOLDER}/{program.name}"),)
        await self.pod.call(keeper.StartCommand(Launch(command, (), b"/", has_input=True)))
        await self._await_dot()

    async def move(self, settings: MovesSection) -> str | None:
        """Move the program, and return how its dirty pages were found, or None if this kernel rules out pre-copy."""
        source, destination, criu = self.pod, await self._build_pod(first=False), self._environment.criu
        await destination.call(keeper.PrepareRestore(), _SECONDS)
        task = Task(JournalEntry(source.folder / "journal"), State(_SPEC, source.name, 1), source)
        packer, unpacker = Packer(source.inner_folder, criu), Unpacker(destination.inner_folder, criu)
        async with AsyncExitStack() as stack:
            dumper = stack.enter_context(closing(Dumper(task, "this host", VacateDeadline(), move_locks=False)))
            if obstacles := (await dumper.begin()).obstacles:
                raise Refusal(obstacles)
            await dumper.prepare()
            send = await stack.enter_async_context(_page_stream(unpacker))
            await send(packer.before_freeze())
            precopy = stack.enter_context(closing(PreCopy(task, dumper, packer, send, settings)))
            await precopy.run_rounds(MoveParameters(), lambda _: None)
            await self.step()  # Only the tracker can find the pages that this changes.
            resources, runtime = await precopy.dump()
            tracker = "hashes" if precopy.hashed_bytes else "write protection"
            images = patch_file_images.read(source.inner_folder / keeper.IMAGES)
            await send(precopy.remaining_chunks(resources, audit=True))
            await send(patched_images(patch_file_images.patch(images, criu, {}, runtime, _SPEC)))
        await destination.call(keeper.RestoreTask(runtime, unpacker.image_bytes), _SECONDS)
        await source.call(keeper.Commit())
        if problem := await destination.call(keeper.Resume()):
            raise SojournError(problem)
        source.kill()
        self.pod = destination
        await self.step()
        return tracker if dumper.lazy_pages else None

    async def _build_pod(self, *, first: bool) -> Pod:
        pod = Pod(self._environment, new_pod_name(_SPEC.task))
        self._pods.push_async_callback(pod.destroy)
        await pod.build(_SPEC, first=first, blocked_devices=())
        return pod

    async def step(self, byte: bytes = b"\n") -> None:
        """Have the program check its state, and change it."""
        await self.pod.call(keeper.WriteInput(self._steps - 1, byte, 0))
        await self._await_dot()

    async def _await_dot(self) -> None:
        self._steps += 1
        while True:
            frames, cursor, _ = spool.read(self.pod.folder / spool.FOLDER, 0)
            if (output := b"".join(data for _, data in frames)) == b"." * self._steps:
                return
            if output.strip(b".") or self.pod.exit_record():
                words = output.strip(b".\n").decode(errors="replace").rpartition("\n")[2] or "it has ended"
                raise SojournError(f"The test's program went wrong: {words[:200]}.")
            await self.pod.call(keeper.AwaitOutput(cursor, 1.0), _SECONDS)


@asynccontextmanager
async def _page_stream(unpacker: Unpacker) -> AsyncIterator[Send]:
    """Yield a function that sends chunks to the unpacker over the loopback, and complete the stream afterwards."""
    key, loop = secrets.token_bytes(tcp_connection.KEY_BYTES), asyncio.get_running_loop()
    with closing(tcp_connection.StreamReceiver(key, ChecksumSink(unpacker))) as receiver:
        port = tcp_connection.listen(
            ("127.0.0.1", 0),
            lambda _, connection, proof: (
                receiver.accept(connection, proof) and bool(loop.run_in_executor(None, receiver.run))
            ),
        )
        address, move = ("127.0.0.1", port), secrets.token_hex(6)
        with closing(await asyncio.to_thread(tcp_connection.StreamSender, "this host", address, move, key)) as sender:
            yield lambda chunks: asyncio.to_thread(sender.send, chunks, last=False)
            await asyncio.to_thread(sender.send, iter(()), last=True)
    await asyncio.to_thread(unpacker.pages.checksums.check)


async def _move_with_each_tracker(environment: PodEnvironment) -> str:
    async with AsyncExitStack() as pods, asyncio.timeout(_SECONDS) as timeout:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, timeout.reschedule, 0)  # This ends the pods too.
        program = MovingProgram(environment, pods)
        await program.start(programs.FOLDER / "selftest")
        trackers = await program.move(MovesSection(tracker="auto"))
        if trackers == "write protection":
            if await program.move(MovesSection(tracker="hashes")) != "hashes":
                raise SojournError("Pre-copy did not track the memory of the test's program.")
            trackers += " and by hashes"
    how = f"found its dirty pages by {trackers}" if trackers else "could not pre-copy, as the kernel has no userfaultfd"
    return f"moved a task with its memory and a live TCP connection, and {how}"


@contextmanager
def private_environment(criu: CriuInstallation) -> Iterator[PodEnvironment]:
    """Put this process into new namespaces, and yield an environment whose pods leave nothing on the host."""
    os.umask(0o022)
    syscalls.unshare(syscalls.CLONE_NEWNET | syscalls.CLONE_NEWNS)
    syscalls.set_link("lo", up=True)
    syscalls.mount("", "/", flags=syscalls.MS_SLAVE | syscalls.MS_REC)
    syscalls.mount("trial", "/run", "tmpfs")  # CRIU caches kernel facts here, which must not mislead another CRIU.
    STATE_FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=STATE_FOLDER, prefix=FOLDER_PREFIX) as folder:
        root = cgroup_of(Path(folder))
        config = Config(local=LocalSection("trial", (root / "pods").path, (root / "keepers").path))
        try:
            overlay = Overlay(config.network, config.local, connected=False)
            yield PodEnvironment(Path(folder), lambda: config, criu, overlay, HostsFiles())
        finally:
            root.remove()


def main() -> None:
    with private_environment(msgspec.json.decode(sys.stdin.buffer.read(), type=CriuInstallation)) as environment:
        achievement = asyncio.run(_move_with_each_tracker(environment))
    print(achievement)


if __name__ == "__main__":
    try:
        main()
    except TimeoutError:
        sys.exit(f"The self-test was ended, or did not finish within {_SECONDS:g} s.")
    except Refusal as refusal:
        sys.exit(f"The move of the test's program was refused. {refusal.reasons[0].message}")
    except (SojournError, OSError) as error:
        sys.exit(f"{explain(error)}.")
