"""Tests of the encrypted connection on loopback, through a relay that records the traffic and may alter it."""

import asyncio
import os
import secrets
import socket
import threading
from contextlib import suppress

import pytest

from sojourn.errors import SojournError
from sojourn_migrator.criu import installation
from sojourn_migrator.stream import tcp_connection
from sojourn_migrator.stream.packer import Packer
from sojourn_migrator.stream.pieces import AREAS
from sojourn_migrator.stream.unpacker import Unpacker

MOVE, KEY = "0123456789ab", secrets.token_bytes(tcp_connection.KEY_BYTES)
# The data is random, so that compression leaves it as it is.
SECRET = b"".join(b"secret" + secrets.token_bytes(4090) for _ in range(1000))


def relay(port, seen, flip_at):
    listener = socket.create_server(("127.0.0.1", 0))

    def pump(source, sink, record):
        with suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                if record is seen and len(seen) <= flip_at < len(seen) + len(data):
                    data[flip_at - len(seen)] ^= 1
                record += data
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def run():
        with listener, listener.accept()[0] as near, socket.create_connection(("127.0.0.1", port)) as far:
            back = threading.Thread(target=pump, args=(far, near, bytearray()))
            back.start()
            pump(near, far, seen)
            back.join()

    threading.Thread(target=run, daemon=True).start()
    return listener.getsockname()


def transfer(folder, seen, key=KEY, flip_at=-1, idle_count=0):
    for area in AREAS:
        for pod in ("here", "there"):
            (folder / pod / area).mkdir(parents=True)
    (folder / "here/tmp/file").write_bytes(SECRET)
    receiver = tcp_connection.StreamReceiver(KEY, Unpacker(folder / "there", installation.chosen()))

    def admit(move, connection, proof):
        if admitted := move == MOVE and receiver.accept(connection, proof):
            threading.Thread(target=receiver.run, daemon=True).start()
        return admitted

    def send(port):
        idle = [socket.create_connection(("127.0.0.1", port)) for _ in range(idle_count)]
        sender = tcp_connection.StreamSender("h2", relay(port, seen, flip_at), MOVE, key)
        try:
            sender.send(Packer(folder / "here", installation.chosen()).after_dump({}), last=True)
        finally:
            for each in (sender, *idle):
                each.close()

    async def scenario():
        await asyncio.to_thread(send, tcp_connection.listen(("127.0.0.1", 0), admit))

    asyncio.run(scenario())
    return receiver


@pytest.mark.parametrize("idle_count", [0, 100])
def test_a_file_arrives_and_cannot_be_read_on_the_way(tmp_path, idle_count):
    seen = bytearray()
    receiver = transfer(tmp_path, seen, idle_count=idle_count)
    assert receiver.complete
    assert (tmp_path / "there/tmp/file").read_bytes() == SECRET
    assert len(seen) > len(SECRET)
    assert b"secret" not in seen
    with socket.socket() as replay:
        assert not receiver.accept(replay, bytes(seen[len(MOVE) : len(MOVE) + 16]))


def test_without_the_key_nothing_is_stored(tmp_path):
    with pytest.raises(SojournError, match="page stream to h2 broke"):
        transfer(tmp_path, bytearray(), key=bytes(tcp_connection.KEY_BYTES))
    assert os.listdir(tmp_path / "there/tmp") == []


@pytest.mark.parametrize("flip_at", [28, 40, 2_000_000])
def test_one_changed_bit_ends_the_move(tmp_path, flip_at):
    with pytest.raises(SojournError, match="damaged on the way"):
        transfer(tmp_path, bytearray(), flip_at=flip_at)
