"""Tests the workers' protocol over real sockets."""

import random
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import grimp
import pytest

from sojourn.packets import frames, worker
from sojourn.packets.frames import Channel
from sojourn.packets.worker_server import JOINED, MAX_UNAUTHENTICATED, WorkerServer

SETUP = frames.Setup("input")


@pytest.fixture
def socket_ends():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield Channel(ours, 1 << 16), theirs


def random_message(rng):
    data, numbers = rng.randbytes(rng.choice((0, 3, 3000))), tuple(rng.sample(range(1 << 40), rng.randrange(4)))
    return rng.choice(
        [
            frames.RunPacket(7, data),
            frames.PacketDone(7, rng.random(), True, data),
            frames.StopPackets(numbers),
            frames.WorkerHeartbeat(),
            SETUP,
        ]
    )


def bytes_of(messages):
    channel = Channel(None, 0)
    for message in messages:
        channel.put(message)
    return channel.unsent


def test_messages_arrive_whole_however_the_stream_is_cut(socket_ends):
    (channel, theirs), rng = socket_ends, random.Random(1)
    sent, received = [random_message(rng) for _ in range(500)], []
    stream = bytes_of(sent)
    while stream:
        del stream[: theirs.send(stream[: rng.choice((1, 2, 5, 5000))])]
        channel.fill()
        received += iter(channel.take, None)
    assert received == sent


def test_a_damaged_stream_gives_messages_or_a_broken_connection():
    broken = 0
    for seed in range(1000):
        rng = random.Random(seed)
        stream = bytes_of([random_message(rng)])
        stream[rng.randrange(min(len(stream), 24))] = rng.randrange(256)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            theirs.sendall(stream)
            (channel := Channel(ours, 1 << 16)).fill()
            try:
                assert isinstance(channel.take(), frames.WorkerMessage | None)
            except ConnectionAbortedError:
                broken += 1
    assert 100 < broken < 1000


def test_a_long_message_is_refused_by_its_length_alone(socket_ends):
    channel, theirs = socket_ends
    theirs.sendall(struct.pack("!I", channel.limit_bytes + 1))
    with pytest.raises(ConnectionAbortedError, match="too long"):
        channel.receive()


class MainProgram:
    """Holds a main program's sockets, which the test's own thread serves."""

    def __init__(self) -> None:
        self.server, listener = WorkerServer(SETUP), socket.create_server(("127.0.0.1", 0))
        self.server.listen(listener)
        self.address, self.received, self.clients = listener.getsockname(), [], []

    def serve(self):
        for connection, message in self.server.receive(self.server.wait(), time.monotonic()):
            self.received.append(message)
            self.server.flush(connection)

    def connect(self):
        self.clients.append(channel := Channel(socket.create_connection(self.address, 30), 1 << 16))
        self.serve()
        return channel, channel.receive().nonce

    def exchange(self, channel, message):
        channel.put(message)
        channel.flush()
        self.serve()
        return channel.receive()

    def answer(self, nonce, task="k3f9.0", secret=None, role="worker"):
        return frames.ChallengeResponse(
            task, b"ours", frames.proof(secret or self.server.secret, role, nonce, task, b"ours")
        )


@pytest.fixture
def main():
    yield (main := MainProgram())
    main.server.close()
    for channel in main.clients:
        channel.socket.close()


def test_a_worker_with_the_secret_is_accepted_once(main: MainProgram):
    channel, nonce = main.connect()
    assert isinstance(main.exchange(channel, main.answer(nonce)), frames.Welcome)
    assert channel.receive() == SETUP
    duplicate, nonce = main.connect()
    with pytest.raises(ConnectionResetError):
        main.exchange(duplicate, main.answer(nonce))
    assert main.received == [JOINED]
    assert list(main.server.workers) == ["k3f9.0"]


@pytest.mark.parametrize(
    "handshake",
    [
        lambda main, nonce: main.answer(nonce, secret=b"of another pool"),
        lambda main, nonce: main.answer(main.connect()[1]),
        lambda main, nonce: main.answer(nonce, role="main"),
        lambda main, nonce: main.answer(nonce, task=""),
        lambda main, nonce: frames.PacketDone(1, 0.0, False, b"a result"),
        lambda main, nonce: frames.DefineFunction(bytes(frames.HANDSHAKE_BYTES)),
    ],
    ids=["wrong secret", "replayed answer", "wrong role", "no task", "no handshake", "too long"],
)
def test_any_other_client_is_disconnected_and_its_messages_are_dropped(main: MainProgram, handshake):
    channel, nonce = main.connect()
    with pytest.raises(ConnectionResetError):
        main.exchange(channel, handshake(main, nonce))
    assert (main.received, main.server.workers) == ([], {})


def test_silent_clients_are_disconnected_to_make_room_for_a_worker(main):
    first, _ = main.connect()
    for _ in range(MAX_UNAUTHENTICATED):
        channel, nonce = main.connect()
    assert isinstance(main.exchange(channel, main.answer(nonce)), frames.Welcome)
    with pytest.raises(ConnectionResetError):
        first.receive()


def test_a_worker_takes_no_packet_from_a_program_without_the_secret():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        handshake = threads.submit(worker._handshake, *listener.getsockname(), "k3f9.0", b"secret")
        with listener.accept()[0] as connection:
            connection.sendall(bytes_of([frames.Challenge(frames.VERSION, b"nonce"), frames.Welcome(b"guess"), SETUP]))
            with pytest.raises(ConnectionAbortedError, match="does not know the pool's secret"):
                handshake.result()


def test_only_main_programs_and_workers_import_pickle():
    graph = grimp.build_graph(
        "sojourn", "sojourn_monitor", "sojourn_migrator", include_external_packages=True, cache_dir=None
    )
    loaders = {"pickle", "cloudpickle", "shelve"} & graph.modules
    users = {user for loader in loaders for user in graph.find_downstream_modules(loader)}
    assert "sojourn.packets.calls" in users
    assert {user for user in users if not user.startswith(("sojourn.packets", "sojourn.cli"))} == set()
