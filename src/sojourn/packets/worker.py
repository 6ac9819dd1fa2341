"""A worker: the command of a task that connects to its main program, and runs the packets that it receives.

Packets run in a child, the runner, so the worker can always respond, stop a packet, or report how one died. The worker
exits when its connection closes. Main programs of other versions start `main` by name.
"""

import hmac
import os
import select
import signal
import socket
import struct
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from sojourn.errors import explain
from sojourn.packets import frames, runner
from sojourn.packets.frames import HEARTBEAT_SECONDS, Channel, PacketResult
from sojourn.text import format_duration

_CONNECT_SECONDS = 10.0
_HANDSHAKE_SECONDS = 60.0
_GRACE_SECONDS = 1.0  # between SIGTERM and SIGKILL, at the time limit
_BATCH_SECONDS = 0.005  # how long a result may wait to be sent together with others
# A stopped main program's kernel still acknowledges, at least every two minutes. A dead host's kernel does not.
_MAX_UNACKED_HEARTBEATS = 180
_LAST_ACK = struct.Struct("56xI")  # tcpi_last_ack_recv, in milliseconds


@dataclass
class _RunningPacket:
    packet: int
    began: float
    deadline: float
    timed_out: bool = False


class Worker:
    """Queues the main program's packets, passes them to a runner one at a time, and sends back the results."""

    def __init__(self, main: Channel, setup: frames.Setup) -> None:
        self._main, self._setup, self._load = main, setup, runner.function_loader(setup)
        self._queue: dict[int, tuple[bytes, bytes]] = {}  # each packet's function and payload, in order
        self._body = b""
        self._runner: runner.Runner | None = None
        self._current: _RunningPacket | None = None
        self._heartbeat_at = self._flush_at = 0.0
        self._batched = self._unacked = 0
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> None:
        """Run the event loop until the connection fails or closes, which raises OSError."""
        self._main.socket.setblocking(False)
        now = time.monotonic()
        while True:
            before, readable = now, self._wait(now)
            now = time.monotonic()
            # The worker was suspended, and that time does not count against the packet's limit.
            if self._current and now - before > 2 * HEARTBEAT_SECONDS:
                self._current.deadline += now - before
            if self._main.socket in readable:
                self._main.fill()
            while message := self._main.take():  # The first message may have been read along with the handshake.
                self._handle(message)
            if self._runner and self._runner.channel.socket in readable:
                self._read_runner(self._runner, now)
            if self._wakeup_reader in readable:
                self._reap(now)
            if self._current and now >= self._current.deadline:
                self._enforce_time_limit(self._current, now)
            if self._queue and not self._current:
                self._begin(now)
            if now >= self._heartbeat_at:
                self._heartbeat(now)
            self._flush(now)

    def _wait(self, now: float) -> list[socket.socket]:
        channels = [self._main, self._runner.channel] if self._runner else [self._main]
        until = min(self._heartbeat_at, self._current.deadline if self._current else self._heartbeat_at)
        if self._batched:
            until = min(until, self._flush_at)
        writing = [one.socket for one in channels if one.unsent and not (one is self._main and self._batched)]
        reading = [self._wakeup_reader, *(one.socket for one in channels)]
        return select.select(reading, writing, [], max(until - now, 0))[0]

    def _flush(self, now: float) -> None:
        """Send buffered data.

        Results of quick packets are batched, but sent early enough for more packets to arrive in time.
        """
        if self._batched >= len(self._queue) or now >= self._flush_at:
            self._batched = 0
            self._main.flush()
        if self._runner:
            try:
                self._runner.channel.flush()
            except OSError:  # The runner is dying, and `_reap` will handle its exit.
                self._runner.channel.unsent.clear()

    def _handle(self, message: object) -> None:
        match message:
            case frames.RunPacket(packet, payload):
                self._queue[packet] = self._body, payload
            case frames.DefineFunction(body):
                self._body = body
            case frames.RecallPackets(packets):
                self._main.put(frames.PacketsReturned(tuple(one for one in packets if self._queue.pop(one, None))))
            case frames.StopPackets(packets):
                for packet in packets:
                    self._queue.pop(packet, None)
                if self._current and self._current.packet in packets:
                    self._discard_runner()

    def _begin(self, now: float) -> None:
        private = [self._main.socket, self._wakeup_reader, self._wakeup_writer]
        child = self._runner = self._runner or runner.Runner(self._setup, self._load, private)
        body, payload = self._queue.pop(packet := next(iter(self._queue)))
        if body is not child.body:
            child.channel.put(frames.DefineFunction(body))
            child.body = body
        child.channel.put(frames.RunPacket(packet, payload))
        self._current = _RunningPacket(packet, now, now + (self._setup.time_limit_seconds or float("inf")))

    def _read_runner(self, child: runner.Runner, now: float) -> bool:
        try:
            has_data, done = child.channel.fill(), child.channel.take()
        except OSError:
            # The runner is dying, or its packet closed or wrote to the socket. The exit status will show which.
            with suppress(ProcessLookupError):
                os.kill(child.pid, signal.SIGKILL)
            time.sleep(0.001)
            return False
        if done and self._current and self._current.timed_out:
            self._report_timeout(self._current, frames.decode_result(done.outcome), now)
        elif done:
            self._current = None
            self._main.put(done)
            self._flush_at = self._flush_at if self._batched else now + _BATCH_SECONDS - done.seconds
            self._batched += 1
        return has_data

    def _reap(self, now: float) -> None:
        self._wakeup_reader.recv(1 << 16)
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if self._runner and ended[0] == self._runner.pid:
                    self._on_runner_exit(self._runner, os.waitstatus_to_exitcode(ended[1]), now)

    def _on_runner_exit(self, child: runner.Runner, status: int, now: float) -> None:
        with suppress(OSError):  # The runner may have sent a result just before it died.
            while child.channel.fill():
                pass
        if (done := child.channel.take()) and self._current and not self._current.timed_out:
            self._main.put(done)
        elif self._current and self._current.timed_out:
            self._report_timeout(self._current, PacketResult(), now)
        elif self._current:
            how = f"exited with status {status}" if status >= 0 else f"died of {_signal_name(-status)}"
            self._main.put(frames.RunnerDied(self._current.packet, how))
        self._discard_runner()

    def _enforce_time_limit(self, current: _RunningPacket, now: float) -> None:
        if current.timed_out or not self._runner:
            self._report_timeout(current, PacketResult(), now)
        else:
            current.timed_out, current.deadline = True, now + _GRACE_SECONDS
            self._runner.signal(signal.SIGTERM)

    def _report_timeout(self, current: _RunningPacket, outcome: PacketResult, now: float) -> None:
        limit = format_duration(self._setup.time_limit_seconds or 0)
        outcome = replace(outcome, problem=f"It was stopped at its time limit of {limit}.")
        self._main.put(frames.PacketDone(current.packet, now - current.began, True, frames.encode(outcome)))
        self._discard_runner()

    def _discard_runner(self) -> None:
        if self._runner:
            self._runner.signal(signal.SIGKILL)
            self._runner.channel.socket.close()
        self._runner = self._current = None

    def _heartbeat(self, now: float) -> None:
        self._heartbeat_at = now + HEARTBEAT_SECONDS
        info = self._main.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_ACK.size)
        self._unacked = self._unacked + 1 if _LAST_ACK.unpack(info)[0] > 2500 * HEARTBEAT_SECONDS else 0
        if self._unacked > _MAX_UNACKED_HEARTBEATS:
            raise TimeoutError("the main program's host has stopped responding")
        if not self._main.unsent:
            self._main.put(frames.WorkerHeartbeat())


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def _handshake(address: str, port: int, task: str, secret: bytes) -> tuple[Channel, frames.Setup]:
    connection = socket.socket()
    connection.settimeout(_CONNECT_SECONDS)
    connection.connect((address, port))
    connection.settimeout(_HANDSHAKE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    channel, nonce = Channel(connection, frames.HANDSHAKE_BYTES), os.urandom(16)
    challenge = channel.receive()
    if not isinstance(challenge, frames.Challenge) or challenge.version != frames.VERSION:
        raise ConnectionAbortedError(f"it does not speak version {frames.VERSION} of the workers' protocol")
    channel.put(frames.ChallengeResponse(task, nonce, frames.proof(secret, "worker", challenge.nonce, task, nonce)))
    channel.flush()
    welcome, expected = channel.receive(), frames.proof(secret, "main", challenge.nonce, task, nonce)
    if not (isinstance(welcome, frames.Welcome) and hmac.compare_digest(welcome.proof, expected)):
        raise ConnectionAbortedError("it does not know the pool's secret")
    channel.limit_bytes = frames.FRAME_BYTES
    return channel, channel.receive()


def _kill_descendants() -> None:
    """Kill all descendants, because a task lasts as long as its last process.

    Orphans are reparented to this process, so each pass finds those that the previous pass missed.
    """
    import psutil  # It is slow to import, and is needed only here.

    with suppress(ChildProcessError):
        while True:
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
            time.sleep(0.005)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    address, port = sys.argv[1:]
    try:
        secret = os.environ.pop(frames.SECRET_VARIABLE).encode()
        channel, setup = _handshake(address, int(port), os.environ["SOJOURN_TASK"], secret)
    except OSError as error:
        sys.exit(f"The worker cannot join its main program at {address}: {explain(error)}.")
    runner.become_subreaper()
    worker = Worker(channel, setup)  # Keep this reference to the end, because the worker owns the signal wakeup socket.
    try:
        worker.serve()
    except (ConnectionResetError, BrokenPipeError):
        pass
    except OSError as error:
        sys.exit(f"The worker gives up: {explain(error)}.")
    finally:
        channel.socket.close()
        signal.set_wakeup_fd(-1)
        _kill_descendants()
