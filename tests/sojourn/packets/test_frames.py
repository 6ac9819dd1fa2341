"""The workers' protocol, over real sockets."""

import random
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import grimp
import pytest

from sojourn.packets import frames, worker
from sojourn.packets.frames import Channel
from sojourn.packets.worker_server import JOINED, MAX_STRANGERS, WorkerServer

SETUP = frames.Setup("input")


@pytest.fixture
def ends():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield Channel(ours, 1 << 16), theirs


def any_message(dice):
    data, numbers = dice.randbytes(dice.choice((0, 3, 3000))), tuple(dice.sample(range(1 << 40), dice.randrange(4)))
    return dice.choice(
        [frames.Run(7, data), frames.Done(7, dice.random(), True, data), frames.Stop(numbers), frames.Beat(), SETUP]
    )


def bytes_of(messages):
    channel = Channel(None, 0)
    for message in messages:
        channel.put(message)
    return channel.unsent


def test_messages_arrive_whole_however_the_stream_is_cut(ends):
    (channel, theirs), dice = ends, random.Random(1)
    sent, received = [any_message(dice) for _ in range(500)], []
    stream = bytes_of(sent)
    while stream:
        del stream[: theirs.send(stream[: dice.choice((1, 2, 5, 5000))])]
        channel.fill()
        received += iter(channel.take, None)
    assert received == sent


def test_a_damaged_stream_gives_messages_or_a_broken_connection():
    broken = 0
    for seed in range(1000):
        dice = random.Random(seed)
        stream = bytes_of([any_message(dice)])
        stream[dice.randrange(min(len(stream), 24))] = dice.randrange(256)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            theirs.sendall(stream)
            (channel := Channel(ours, 1 << 16)).fill()
            try:
                assert isinstance(channel.take(), frames.Message | None)
            except ConnectionAbortedError:
                broken += 1
    assert 100 < broken < 1000


def test_a_long_message_is_refused_by_its_length_alone(ends):
    channel, theirs = ends
    theirs.sendall(struct.pack("!I", channel.limit_bytes + 1))
    with pytest.raises(ConnectionAbortedError, match="too long"):
        channel.receive()


class Door:
    """A main program's sockets, served by the test's own thread."""

    def __init__(self):
        self.board, listener = WorkerServer(SETUP), socket.create_server(("127.0.0.1", 0))
        self.board.listen(listener)
        self.address, self.heard, self.callers = listener.getsockname(), [], []

    def serve(self):
        for link, message in self.board.hear(self.board.wait(), time.monotonic()):
            self.heard.append(message)
            self.board.flush(link)

    def call(self):
        self.callers.append(channel := Channel(socket.create_connection(self.address, 30), 1 << 16))
        self.serve()
        return channel, channel.receive().nonce

    def say(self, channel, message):
        channel.put(message)
        channel.flush()
        self.serve()
        return channel.receive()

    def answer(self, nonce, task="k3f9.0", secret=None, role="worker"):
        return frames.Answer(task, b"ours", frames.proof(secret or self.board.secret, role, nonce, task, b"ours"))


@pytest.fixture
def door():
    yield (door := Door())
    door.board.close()
    for channel in door.callers:
        channel.socket.close()


def test_a_worker_with_the_secret_is_let_in_once(door):
    channel, nonce = door.call()
    assert isinstance(door.say(channel, door.answer(nonce)), frames.Welcome)
    assert channel.receive() == SETUP
    twin, nonce = door.call()
    with pytest.raises(ConnectionResetError):
        door.say(twin, door.answer(nonce))
    assert door.heard == [JOINED]
    assert list(door.board.links) == ["k3f9.0"]


@pytest.mark.parametrize(
    "greeting",
    [
        lambda door, nonce: door.answer(nonce, secret=b"of another pool"),
        lambda door, nonce: door.answer(door.call()[1]),
        lambda door, nonce: door.answer(nonce, role="main"),
        lambda door, nonce: door.answer(nonce, task=""),
        lambda door, nonce: frames.Done(1, 0.0, False, b"a result"),
        lambda door, nonce: frames.Define(bytes(frames.GREETING_BYTES)),
    ],
    ids=["wrong secret", "another call's answer", "wrong role", "no task", "no greeting", "too long"],
)
def test_any_other_caller_is_hung_up_on_and_never_heard(door, greeting):
    channel, nonce = door.call()
    with pytest.raises(ConnectionResetError):
        door.say(channel, greeting(door, nonce))
    assert (door.heard, door.board.links) == ([], {})


def test_callers_that_say_nothing_make_way_for_a_worker(door):
    first, _ = door.call()
    for _ in range(MAX_STRANGERS):
        channel, nonce = door.call()
    assert isinstance(door.say(channel, door.answer(nonce)), frames.Welcome)
    with pytest.raises(ConnectionResetError):
        first.receive()


def test_a_worker_takes_no_packet_from_a_program_without_the_secret():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        greeting = threads.submit(worker._greet, *listener.getsockname(), "k3f9.0", b"secret")
        with listener.accept()[0] as connection:
            connection.sendall(bytes_of([frames.Challenge(frames.VERSION, b"nonce"), frames.Welcome(b"guess"), SETUP]))
            with pytest.raises(ConnectionAbortedError, match="does not know the pool's secret"):
                greeting.result()


def test_only_main_programs_and_workers_have_anything_to_do_with_pickles():
    graph = grimp.build_graph(
        "sojourn", "sojourn_monitor", "sojourn_migrator", include_external_packages=True, cache_dir=None
    )
    loaders = {"pickle", "cloudpickle", "shelve"} & graph.modules
    users = {user for loader in loaders for user in graph.find_downstream_modules(loader)}
    assert "sojourn.packets.calls" in users
    assert {user for user in users if not user.startswith(("sojourn.packets", "sojourn.cli"))} == set()
