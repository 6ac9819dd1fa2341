"""What a task brings with it: the page stream and its pieces, checkpoints, CRIU's pagemaps, and the spool."""

import errno
import os
import shutil
import socket
import stat
from contextlib import closing
from mmap import PAGESIZE

import msgspec
import pytest
import xxhash
from msgspec.structs import replace

from sojourn.errors import SojournError
from sojourn.rpc import envelope
from sojourn.text import MIB
from sojourn_migrator.checkpoint import archive
from sojourn_migrator.criu import image, installation
from sojourn_migrator.criu.pagemap import Pagemap, Span
from sojourn_migrator.messages.keeper import IMAGES, LAZY_PAGE_STORE
from sojourn_migrator.refusal import Refusal
from sojourn_migrator.storage import spool
from sojourn_migrator.stream import tcp_connection
from sojourn_migrator.stream.checksum_sink import ChecksumSink
from sojourn_migrator.stream.pieces import AREAS, ChunkHeader, Data, LazyData, Node, Pages, Piece
from sojourn_migrator.stream.unpacker import Unpacker
from tests.parsers.dice import REFUSED, outcome, seeded

KEY = bytes(range(tcp_connection.KEY_BYTES))
# No device is among them, and a link can lead only to the test's own folder.
MODES = (stat.S_IFREG | 0o644, stat.S_IFREG | 0o4755, stat.S_IFDIR | 0o755, stat.S_IFLNK | 0o777, stat.S_IFIFO, 0, -1)
NAMES = (b"a", b"a", b"a", b"b", b"b", b"victim", b"pagemap-1.img", b"..", b"", b"a/..", b"\0", b"\xff" * 300)
TARGETS = (b"../../outside", b"../../outside/victim")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


def emptied(path):
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    return path


def some_chunks(dice):
    return dice.some(lambda: (tuple(dice.some(lambda: dice.value(Piece), 3, 1)), dice.randbytes(40) * 3), 3, 1)


@seeded(40)
def test_a_chunks_header_arrives_whole_or_is_malformed(dice):
    data = envelope.encode(header := dice.value(ChunkHeader))
    assert envelope.decode(data, ChunkHeader) == header
    for _ in range(15):
        outcome(lambda one: envelope.decode(one, ChunkHeader), dice.spoiled(data, msgspec.msgpack), "is malformed")


class ListSink:
    def __init__(self):
        self.chunks = []

    def take(self, pieces, payload):
        self.chunks.append((pieces, bytes(payload)))

    def finish(self):
        pass

    close = finish


def connected():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return socket.create_connection(listener.getsockname()), listener.accept()[0]


def received(stream):
    near, far = connected()
    with near, far:
        receiver = tcp_connection.StreamReceiver(KEY, sink := ListSink())
        assert receiver.accept(
            far, tcp_connection.AESGCM(KEY).encrypt(tcp_connection._nonce(tcp_connection._GREETING, 0), b"", None)
        )
        near.sendall(stream)
        near.shutdown(socket.SHUT_WR)
        receiver.run()
    return sink.chunks, receiver.complete


@seeded(20)
def test_the_encrypted_stream_gives_what_was_sent_as_far_as_any_damage(dice):
    chunks, (near, far) = some_chunks(dice), connected()
    with near, far, far.makefile("rb") as file:
        channel = tcp_connection._EncryptedChannel(near, KEY, tcp_connection._OUTWARD, tcp_connection._BACK)
        for pieces, payload in chunks:
            channel.send(envelope.encode(ChunkHeader(pieces)))
            channel.send(payload)
        channel.send(envelope.encode(ChunkHeader((), last=True)))
        channel.close()
        stream = file.read()
    assert received(stream) == (chunks, True)
    for _ in range(6):
        taken, complete = received(spoiled := dice.damaged(stream))
        assert (taken, complete) == (chunks[: len(taken)], spoiled.startswith(stream))


def some_piece(dice):
    """Each field holds anything that its type allows, but mostly something near enough to be acted on."""
    piece = dice.value(dice.choice((Piece, Node)))
    place = lambda: tuple(dice.some(lambda: dice.choice(NAMES), 2, 1))  # noqa: E731
    area = lambda: dice.choice((*AREAS, "tmp", "tmp", "tmp", "tmp", IMAGES, "../outside"))  # noqa: E731
    always = {"area": area(), "place": place(), "first_area": area(), "first_place": place()}
    always |= {"mode": dice.choice(MODES), "target": dice.choice(TARGETS)}
    always |= {"length": dice.choice((0, 1, PAGESIZE))} if isinstance(piece, Data | Pages | LazyData) else {}
    usual = {"uid": 7, "gid": 7, "times_ns": (1, 1), "size": 9, "device": 0, "attributes": (), "keep": False}
    usual |= {"precopied_as": dice.choice((b"", b"", b"a")), "offset": 0, "pid": 1, "address": 0, "length": PAGESIZE}
    changes = {name: value for name, value in usual.items() if dice.random() < 0.85} | always
    return replace(piece, **{name: value for name, value in changes.items() if hasattr(piece, name)})


@pytest.mark.root  # It needs CRIU's protobuf modules.
@seeded(50)
def test_no_pieces_lead_out_of_the_pod_or_to_an_error_that_is_not_reported(folder, dice):
    pod, victim = emptied(folder / "deep/er/pod"), emptied(folder / "deep/er/outside") / "victim"
    for area in (*AREAS, LAZY_PAGE_STORE):
        (pod / area).mkdir(parents=True, exist_ok=True)
    victim.write_bytes(b"mine")

    def snapshot():
        found = map(os.stat, (victim, victim.parent, pod.parent))
        return [(one.st_mode, one.st_uid, one.st_nlink, one.st_size, one.st_ctime_ns) for one in found]

    before, descriptors, content = snapshot(), len(os.listdir("/proc/self/fd")), dice.randbytes(dice.randrange(99))

    def give(pieces, payload=None):
        """The receiver tells the source of these two kinds of error, and of no other."""
        size = sum(piece.length for piece in pieces if isinstance(piece, Data | Pages | LazyData))
        with closing(ChecksumSink(Unpacker(pod, installation.chosen(), MIB))) as intake:
            try:
                intake.take(
                    envelope.decode(envelope.encode(ChunkHeader(pieces)), ChunkHeader).pieces,
                    memoryview(payload or bytes(size)),
                )
                intake.finish()
            except (SojournError, OSError) as error:
                assert getattr(error, "errno", None) != errno.EBADF  # noqa: PT017

    give((Node("tmp", (b"b",), stat.S_IFREG | 0o640, size=len(content)), Data(0, len(content))), content)
    assert (pod / "tmp/b").read_bytes() == content
    give((Node("tmp", (b"a",), stat.S_IFLNK, target=dice.choice(TARGETS)),))
    for _ in range(20):
        give(tuple(dice.some(lambda: some_piece(dice), 3, 1)))
    assert (snapshot(), victim.read_bytes()) == (before, b"mine")
    assert len(os.listdir("/proc/self/fd")) <= descriptors


@seeded(40)
def test_a_checkpoint_is_read_whole_or_refused_by_name(folder, dice):
    chunks, path = some_chunks(dice), emptied(folder / "vault") / "checkpoint"
    with closing(archive.Draft(path)) as draft:
        writer = archive.ChunkWriter(draft)
        manifest = replace(dice.value(archive.Manifest), spans=(writer.add(iter(chunks)),), tables={}, packs={})
        digest, data = writer.finish(manifest), path.read_bytes()

    def read(data, digest=digest):
        path.write_bytes(data)
        try:
            with closing(archive.Reader(path, digest, "h1")) as reader:
                spans = reader.manifest.spans
                return reader.manifest, [
                    (pieces, bytes(body)) for span in spans for pieces, body in reader.chunks(span)
                ]
        except Refusal as refusal:
            raise SojournError(refusal.reasons[0].code) from None

    def read_with_a_right_digest(body):
        return read(body + xxhash.xxh3_128_digest(body), xxhash.xxh3_128_hexdigest(body))

    assert read(data) == (manifest, chunks)
    for _ in range(10):
        assert outcome(read, dice.damaged(data), "^checkpoint-(damaged|foreign)$") is REFUSED
        words = "^checkpoint-(damaged|foreign)$|changed while it was being read|is malformed"
        outcome(read_with_a_right_digest, dice.damaged(data[: -archive.DIGEST_BYTES]), words)


@pytest.mark.root  # It needs CRIU's protobuf modules.
@seeded(40)
def test_a_pagemap(dice):
    criu = installation.chosen()
    formats = criu.module("images.pagemap_pb2")
    spans = dice.some(
        lambda: Span(PAGESIZE * dice.getrandbits(35), PAGESIZE * dice.randint(1, 999), dice.random() < 0.5)
    )
    entries = (
        formats.pagemap_entry(vaddr=span.address, compat_nr_pages=span.length // PAGESIZE, flags=4 * span.stored)
        for span in spans
    )
    data = image.with_records(
        bytes(8), (one.SerializeToString() for one in (formats.pagemap_head(pages_id=1), *entries))
    )
    assert Pagemap(criu, data).spans() == spans
    for _ in range(15):
        if (found := outcome(lambda one: Pagemap(criu, one), dice.damaged(data), "is damaged")) is not REFUSED:
            assert all(span.stored for span in Pagemap(criu, found.with_all_stored()).spans())


@seeded(40)
def test_a_spool_gives_all_the_output_before_any_damage(folder, dice):
    frames = dice.some(lambda: (dice.choice((1, 2)), dice.randbytes(dice.randrange(30))), 6, 1)
    writer, ends = spool.SpoolWriter(output := emptied(folder / spool.FOLDER), 4 * MIB), [0]
    for frame in frames:
        assert writer.append(*frame)
        ends.append(writer.cursor)
    os.close(writer._fd)
    data, at = (output / "0").read_bytes(), dice.randrange(len(frames))
    assert spool.read(output, ends[at]) == (frames[at:], ends[-1], False)
    for _ in range(15):
        (output / "0").write_bytes(spoiled := data[: ends[at]] + dice.damaged(data[ends[at] :]))
        pieces, cursor, _ = spool.read(output, 0)
        assert pieces[:at] == frames[:at]
        assert cursor <= len(spoiled)
        assert {fd for fd, _ in pieces + spool.read(output, dice.value(int) % 2**64)[0]} <= {1, 2}
