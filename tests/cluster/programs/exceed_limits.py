"""Goes past each of a migrator's limits, prints the refusal, and keeps its connections."""

import select
import signal
import socket

from sojourn.client.connection import Client
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import commands
from sojourn.rpc import envelope


def announce(length):
    """Announce a request of this length, and send only one byte of it."""
    kept.append(connection := socket.socket(socket.AF_UNIX))
    connection.connect(commands.LOCAL_SOCKET)
    connection.sendall(envelope.LENGTH.pack(length) + b"x")
    return connection


def refusal(connections):
    (connection, *_), _, _ = select.select(connections, [], [], 60)
    return envelope.decode(connection.recv(4096)[envelope.LENGTH.size :], envelope.ResponseEnvelope).error


client, kept = Client(), []
for _ in range(100_000):
    try:
        client.call(commands.SetAvailability("nowhere", "take"), 60)
    except SojournError as error:
        if error.kind is ErrorKind.REFUSED:
            print(error, flush=True)
            break
print(refusal([announce(envelope.MAX_MESSAGE_BYTES + 1)]), flush=True)
print(refusal([announce(envelope.MAX_MESSAGE_BYTES) for _ in range(17)]), flush=True)
signal.pause()
