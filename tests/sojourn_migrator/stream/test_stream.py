"""Tests that send real folders from a packer, through the stream's encoding, to an unpacker."""

import os
import random
import resource
import stat
import struct
from contextlib import closing
from mmap import PAGESIZE
from pathlib import Path

import psutil
import pytest

from sojourn.errors import SojournError
from sojourn.rpc import envelope
from sojourn.text import GIB, MIB
from sojourn_migrator.criu import installation
from sojourn_migrator.criu.pagemap import Pagemap
from sojourn_migrator.linux.ranges import Ranges
from sojourn_migrator.messages.keeper import IMAGES
from sojourn_migrator.storage import spool
from sojourn_migrator.stream.criu_page_files import MAX_PAGEMAP_BYTES
from sojourn_migrator.stream.packer import Packer
from sojourn_migrator.stream.pieces import (
    AREAS,
    CHUNK_BYTES,
    MAX_DEPTH,
    MAX_PIECES,
    ChunkHeader,
    Data,
    Deletion,
    HardLink,
    Node,
    Pages,
)
from sojourn_migrator.stream.unpacker import Unpacker

FILE, FOLDER, LINK = stat.S_IFREG | 0o644, stat.S_IFDIR | 0o755, stat.S_IFLNK | 0o777


class Stream:
    def __init__(self, folder):
        self.source, self.target = folder / "source", folder / "target"
        self.criu, self.chunks = installation.chosen(), 0
        for pod in (self.source, self.target):
            for area in AREAS:
                (pod / area).mkdir(parents=True)
        self.packer, self.unpacker = Packer(self.source, self.criu), Unpacker(self.target, self.criu)

    def unpack(self, pieces, payload=b""):
        header = envelope.decode(envelope.encode(ChunkHeader(tuple(pieces))), ChunkHeader)
        self.unpacker.take(header.pieces, memoryview(payload))
        self.chunks += 1

    def send(self, chunks):
        for pieces, payload in chunks:
            self.unpack(pieces, payload)

    def finish(self, host_pids=None):
        self.send(self.packer.after_dump(host_pids or {}))
        self.unpacker.finish()

    def write_pagemap(self, pid, *spans):
        formats = self.criu.module("images.pagemap_pb2")
        records = [formats.pagemap_head(pages_id=1)]
        records += [formats.pagemap_entry(vaddr=at, compat_nr_pages=pages, flags=flags) for at, pages, flags in spans]
        bodies = [record.SerializeToString() for record in records]
        image = bytes(8) + b"".join(struct.pack("<I", len(body)) + body for body in bodies)
        (self.source / IMAGES / f"pagemap-{pid}.img").write_bytes(image)


@pytest.fixture
def stream(tmp_path):
    stream = Stream(tmp_path)
    with closing(stream.unpacker):
        yield stream


@pytest.fixture
def outside(tmp_path):
    """Yield a folder beside the pods, and check afterwards that the test has not changed it."""
    folder = tmp_path / "outside"
    folder.mkdir()
    (folder / "file").write_text("precious")
    before = folder.stat().st_mode, described(folder)
    yield folder
    assert (folder.stat().st_mode, described(folder)) == before


def described(folder):
    found = {}
    for path in folder.iterdir():
        status = path.lstat()
        attributes = {name: os.getxattr(path, name) for name in os.listxattr(path, follow_symlinks=False)}
        read = {stat.S_IFREG: Path.read_bytes, stat.S_IFLNK: os.readlink, stat.S_IFDIR: described}
        content = read.get(stat.S_IFMT(status.st_mode), lambda _: None)(path)
        facts = status.st_mode, status.st_uid, status.st_gid, status.st_mtime_ns, status.st_nlink
        found[path.name] = facts, attributes, content
    return found


def test_files_of_every_kind_arrive_as_they_were(stream, outside):
    tmp = stream.source / "tmp"
    (tmp / "closed/empty").mkdir(parents=True)
    (tmp / "closed/large").write_bytes(random.Random(0).randbytes(2 * CHUNK_BYTES + 17))
    (tmp / "nothing").touch()
    for name in (b"sp ace", b"new\nline", b"caf\xe9", b"-rf", b"...", b"x" * 255):
        (tmp / os.fsdecode(name)).write_bytes(name)
    (tmp / "dangling").symlink_to("no/such/file")
    (tmp / "leads out").symlink_to(outside)
    os.mkfifo(tmp / "fifo")
    os.mknod(tmp / "socket", stat.S_IFSOCK | 0o700)
    os.setxattr(tmp / "nothing", "user.note", b"\x00\xff")
    os.setxattr(tmp / "closed", "user.note", b"")
    for name in ("closed", "closed/large", "fifo", "dangling", "leads out"):
        os.chown(tmp / name, 1234, 5678, follow_symlinks=False)
        os.utime(tmp / name, ns=(1, 1_234_567_890_123_456_789), follow_symlinks=False)
    for name, mode in (("closed", 0o1500), ("closed/large", 0o6755), ("fifo", 0o666), ("nothing", 0)):
        (tmp / name).chmod(mode)
    stream.finish()
    assert described(stream.target / "tmp") == described(tmp)


def test_hard_links_stay_one_file_even_across_areas(stream):
    (stream.source / "tmp/a").write_text("once")
    names = ["tmp/b", "var-tmp/c"]
    for name in names:
        (stream.source / name).hardlink_to(stream.source / "tmp/a")
    stream.finish()
    assert all((stream.target / name).samefile(stream.target / "tmp/a") for name in names)
    assert stream.unpacker.bytes_received == len("once")


def test_holes_are_neither_sent_nor_filled(stream):
    with (stream.source / "tmp/sparse").open("wb") as file:
        file.truncate(GIB)
        os.pwrite(file.fileno(), b"island", 500 * MIB)
    stream.finish()
    with (stream.target / "tmp/sparse").open("rb") as file:
        status = os.fstat(file.fileno())
        assert (status.st_size, os.pread(file.fileno(), 8, 500 * MIB - 1)) == (GIB, b"\0island\0")
    assert max(status.st_blocks * 512, stream.unpacker.bytes_received) <= 4 * MIB


def test_more_files_than_a_chunk_holds(stream):
    for number in range(MAX_PIECES):
        (stream.source / "tmp" / str(number)).write_text(str(number))
    stream.finish()
    assert stream.chunks > 1
    assert described(stream.target / "tmp") == described(stream.source / "tmp")


def test_precopied_output_is_completed_in_the_freeze_and_not_sent_twice(stream):
    source, target = stream.source / spool.FOLDER, stream.target / spool.FOLDER
    writer = spool.SpoolWriter(source, GIB)
    for _ in range(3):
        writer.append(1, b"a" * 600_000)
    stream.send(stream.packer.before_freeze())
    for _ in range(2):
        writer.append(2, b"b" * 600_000)
    stream.finish()
    segments = {path.name: path.read_bytes() for path in source.iterdir()}
    assert {path.name: path.read_bytes() for path in target.iterdir()} == segments
    assert stream.unpacker.bytes_received == sum(map(len, segments.values()))


@pytest.mark.parametrize("reserved_mib", [0, 1, 2, 9])
def test_stored_pages_arrive_in_their_places(stream, reserved_mib):
    stream.unpacker.pages.reserve(reserved_mib * MIB)
    memory = random.Random(0).randbytes(303 * PAGESIZE)
    stream.write_pagemap(9, (0x100000, 3, 0x4), (0x8000000, 300, 0x4))
    (stream.source / IMAGES / "pages-1.img").write_bytes(memory)
    stream.finish({9: os.getpid()})
    assert (stream.target / IMAGES / "pages-1.img").read_bytes() == memory
    assert sorted(os.listdir(stream.target / IMAGES)) == ["pagemap-9.img", "pages-1.img"]


def test_missing_or_unexpected_pages_are_refused(stream):
    stream.write_pagemap(9, (0x100000, 2, 0x2))
    (stream.source / IMAGES / "pagemap-9.img").rename(stream.target / IMAGES / "pagemap-9.img")
    stream.unpack([Pages(9, 0x100000, PAGESIZE)], bytes(PAGESIZE))
    with pytest.raises(SojournError, match=f"{PAGESIZE} bytes of .* process 9 arrived, and not {2 * PAGESIZE}"):
        stream.unpacker.finish()
    with pytest.raises(SojournError, match="that process 9 does not have"):
        stream.unpack([Pages(9, 0x100000 + 2 * PAGESIZE, PAGESIZE)], bytes(PAGESIZE))


@pytest.fixture
def little_memory():
    """Turn a large allocation into a MemoryError, so that a failing test does not exhaust the machine's memory."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 64 * MIB, hard))
    yield
    resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


@pytest.mark.parametrize(
    ("size", "words"),
    [(max(4 * GIB, psutil.virtual_memory().total // 100), "larger than"), (8 * MIB, "an entry lacks a field")],
)
@pytest.mark.usefixtures("little_memory")
def test_a_sparse_pagemap_is_refused_without_using_much_memory(stream, size, words):
    stream.unpack([Node(IMAGES, (b"pagemap-1.img",), FILE, size=size)])
    with pytest.raises(SojournError, match=words):
        stream.unpack([Pages(1, 0x100000, PAGESIZE)], bytes(PAGESIZE))
    with pytest.raises(SojournError, match=words):
        stream.unpacker.finish()


def test_a_pagemap_with_an_entry_for_every_page_of_the_hosts_memory_is_within_the_limit(stream):
    entry = stream.criu.module("images.pagemap_pb2").pagemap_entry
    longest = entry(vaddr=(1 << 64) - PAGESIZE, compat_nr_pages=1, nr_pages=1, in_parent=False, flags=0x6)
    assert (4 + longest.ByteSize()) * (psutil.virtual_memory().total // PAGESIZE) < MAX_PAGEMAP_BYTES


def test_folders_nested_too_deeply_are_refused(stream):
    stream.source.joinpath("tmp", *["d"] * (MAX_DEPTH + 1)).mkdir(parents=True)
    with pytest.raises(SojournError, match="nested more than"):
        stream.finish()


@pytest.mark.parametrize(
    "piece",
    [
        Node("tmp", (b"..", b"..", b"outside", b"file"), FILE),
        Node("tmp", (b"../../outside/file",), FILE),
        Node("../outside", (b"file",), FILE),
        Node("tmp", (), FOLDER),
        Node("tmp", (b".",), FOLDER),
        Node("tmp", (b"nul\0",), FILE),
        HardLink("tmp", (b"link",), "tmp", (b"..", b"..", b"outside", b"file")),
    ],
)
@pytest.mark.usefixtures("outside")
def test_a_path_out_of_the_pod_is_refused(stream, piece):
    with pytest.raises(SojournError, match="outside the pod"):
        stream.unpack([piece])


@pytest.mark.parametrize(
    "piece",
    [
        Node("tmp", (b"folder", b"file"), FILE),
        Node("tmp", (b"file",), FILE, keep=True),
        Node("tmp", (b"folder",), stat.S_IFDIR | 0o777),
        HardLink("tmp", (b"link",), "tmp", (b"folder", b"file")),
    ],
)
def test_a_symbolic_link_is_never_followed(stream, outside, piece):
    targets = {b"folder": outside, b"file": outside / "file"}
    stream.unpack(Node("tmp", (name,), LINK, target=bytes(target)) for name, target in targets.items())

    def unpack():
        stream.unpack([piece])
        stream.unpacker.finish()

    with pytest.raises(OSError, match=r"Not a directory|symbolic links"):
        unpack()


@pytest.mark.parametrize(
    "piece",
    [
        Node(IMAGES, (b"pagemap-1.img",), stat.S_IFIFO | 0o600),
        Node(spool.FOLDER, (b"0",), LINK, target=b"../../outside/file"),
        HardLink(IMAGES, (b"pagemap-1.img",), "tmp", (b"link",)),
    ],
)
def test_what_root_opens_by_path_is_never_a_link_or_a_fifo(stream, piece):
    stream.unpack([Node("tmp", (b"link",), LINK, target=b"../../outside/file")])
    with pytest.raises(SojournError, match="a link or a special file"):
        stream.unpack([piece])
    assert not os.listdir(stream.target / piece.area)


@pytest.mark.parametrize(("payload", "words"), [(b"abc", "not as long as its pieces"), (b"abcd", "belongs to no file")])
def test_data_that_does_not_add_up_is_refused(stream, payload, words):
    with pytest.raises(SojournError, match=words):
        stream.unpack([Data(0, 4)], payload)


def test_hidden_memory_that_criu_lists_on_an_old_kernel_is_removed_from_the_pagemap(stream):
    stream.write_pagemap(300, (PAGESIZE, 3, 4), (8 * PAGESIZE, 2, 2), (16 * PAGESIZE, 1, 4))
    pages = [bytes([number]) * PAGESIZE for number in range(4)]
    (stream.source / IMAGES / "pages-1.img").write_bytes(b"".join(pages))
    hidden = Ranges([(2 * PAGESIZE, 3 * PAGESIZE), (8 * PAGESIZE, 16 * PAGESIZE)])
    stream.send(stream.packer.after_dump({300: 0}, {300: hidden}))
    stream.unpacker.finish()
    spans = Pagemap(stream.criu, (stream.target / IMAGES / "pagemap-300.img").read_bytes()).spans()
    assert [(span.address // PAGESIZE, span.length) for span in spans] == [(1, PAGESIZE), (3, PAGESIZE), (16, PAGESIZE)]
    assert (stream.target / IMAGES / "pages-1.img").read_bytes() == pages[0] + pages[2] + pages[3]


def test_files_that_the_first_release_precopied_get_their_names_or_are_deleted(stream):
    for name in (b".ahead-1", b".ahead-2"):
        stream.unpack([Node("tmp", (name,), FILE, size=4), Data(0, 4)], b"text")
    stream.unpack([Node("tmp", (b"large",), FILE, size=4, precopied_as=b".ahead-1"), Deletion("tmp", (b".ahead-2",))])
    stream.unpacker.finish()
    assert {path.name: path.read_text() for path in (stream.target / "tmp").iterdir()} == {"large": "text"}
