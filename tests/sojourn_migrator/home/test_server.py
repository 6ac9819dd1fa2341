"""A real server in a thread, and a client's connection to it over loopback."""

import asyncio
import errno
import os
import socket
import stat
import threading

import msgspec
import pytest

from sojourn.model.homes import Home
from sojourn_migrator.home import control, wire
from sojourn_migrator.home.channel import FileChannel
from sojourn_migrator.home.server.sessions import TaskServer
from sojourn_migrator.messages.file_view import FileView


class Server:
    def __init__(self, folder):
        self.folder, self._socket = folder / "served", folder / "socket"
        self.folder.mkdir()
        view = FileView(Home("h1"), "h1", bytes(self.folder))
        threading.Thread(target=TaskServer(control.listen(self._socket), view).run, daemon=True).start()

    def connect(self, pod="a", epoch=1, key=bytes(32)):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            ours = socket.create_connection(listener.getsockname())
            with listener.accept()[0] as theirs:
                request = control.ServeSession(pod, "h2", epoch, bytes(32))
                asyncio.run(control.call(self._socket, request, 30, theirs.fileno()))
        return Client(FileChannel(ours, key, is_server=False))

    def place(self, name=b"", folder=None, number=1):
        return wire.FilePlace(number, folder or bytes(self.folder), 0, name)


class Client:
    def __init__(self, channel):
        self._channel, self._id = channel, 0
        channel.connection.settimeout(30)

    def ask(self, request, number=None, in_doubt=False):
        self._id = number or self._id + 1
        self._channel.send(msgspec.msgpack.encode(wire.RequestFrame(self._id, 0, request, in_doubt)))
        while not (replies := list(self._channel.receive())):
            pass
        return msgspec.msgpack.decode(replies[0], type=wire.FileReply)

    def create(self, place, handle=1):
        return self.ask(wire.OpenHandle(place, handle, os.O_RDWR | os.O_CREAT, mode=0o600))


@pytest.fixture
def server(tmp_path):
    umask = os.umask(0o022)  # The server sets the umask, which its thread shares with this process.
    yield Server(tmp_path)
    os.umask(umask)


def test_a_request_that_is_sent_again_after_a_new_connection_counts_once(server):
    first, append = server.connect(), wire.WriteData(1, 0, b"line\n", append=True)
    first.create(server.place(b"log"))
    reply = first.ask(append, 2)
    assert server.connect().ask(append, 2) == reply
    assert (server.folder / "log").read_text() == "line\n"


def test_a_request_that_an_earlier_server_may_have_carried_out_counts_once(server):
    (server.folder / "log").write_text("old\nline\n")
    (server.folder / "made").mkdir()
    client = server.connect()
    client.create(server.place(b"log"))
    make = wire.MakeEntry(server.place(b"made"), stat.S_IFDIR | 0o700)
    requests = wire.WriteData(1, 4, b"line\n", append=True), make, wire.RemoveEntry(server.place(b"gone"), False)
    assert [client.ask(request, in_doubt=True).errno for request in requests] == [0, 0, 0]
    assert (server.folder / "log").read_text() == "old\nline\n"
    assert client.ask(make).errno == errno.EEXIST


def test_no_name_or_link_leads_out_of_the_served_folders(server, tmp_path):
    (tmp_path / "secret").write_text("x")
    (server.folder / "up").symlink_to(tmp_path)
    (server.folder / "link").symlink_to(tmp_path / "secret")
    places = {
        server.place(b"passwd", b"/etc", 2): errno.EACCES,
        server.place(b"secret", bytes(server.folder / "up"), 3): errno.ESTALE,
        server.place(b"secret", bytes(server.folder / ".."), 4): errno.ESTALE,
        server.place(b"../secret"): errno.EINVAL,
        server.place(b".."): errno.EINVAL,
        server.place(b"link"): errno.ELOOP,
    }
    client = server.connect()
    for flags in (os.O_RDONLY, os.O_WRONLY | os.O_CREAT | os.O_TRUNC):
        assert {place: client.ask(wire.OpenHandle(place, 1, flags)).errno for place in places} == places
    assert (tmp_path / "secret").read_text() == "x"


def test_an_earlier_copy_is_cut_off_once_a_later_one_changes_a_file(server):
    old, new = server.connect("old", 1), server.connect("new", 2)
    assert new.ask(wire.StatFile(server.place())).errno == 0
    assert old.create(server.place(b"a")).errno == 0
    new.create(server.place(b"b"))
    for client in (old, server.connect("old", 1)):
        with pytest.raises(ConnectionError):
            client.create(server.place(b"c"), 2)
    assert sorted(os.listdir(server.folder)) == ["a", "b"]


def test_a_connection_with_another_key_is_closed(server):
    with pytest.raises(ConnectionError):
        server.connect(key=b"x" * 32).create(server.place(b"a"))
    assert os.listdir(server.folder) == []


def test_a_client_that_has_missed_the_first_greeting_still_hears_that_the_server_is_new(server):
    assert server.connect().ask(wire.Resumption()).number == 0
    client = server.connect()
    assert client.ask(wire.Resumption()).number == 0
    client.ask(wire.Barrier())
    assert server.connect().ask(wire.Resumption()).number == 1
