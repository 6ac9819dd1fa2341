"""stream.py serve|HOST: both ends send a seeded stream and check the other's, until the file `stop` exists.

UDP datagrams and fresh connections go to and fro beside it, until one of each has been answered after the `stop`.
Each end prints what it verified.
"""

import os
import random
import socket
import sys
import threading
import time
from contextlib import suppress

PORT, BLOCK = 7000, 4096


def send(connection, threads):
    dice = random.Random(1)
    while not os.path.exists("stop"):
        connection.sendall(dice.randbytes(8 * BLOCK))
        time.sleep(0.003)
    for thread in threads:  # the server ends with the stream
        thread.join()
    connection.shutdown(socket.SHUT_WR)


def exchange(connection, *threads):
    (sender := threading.Thread(target=send, args=(connection, threads), daemon=True)).start()
    print("set", flush=True)
    dice, reader, blocks = random.Random(1), connection.makefile("rb"), 0
    while data := reader.read(8 * BLOCK):
        assert data == dice.randbytes(8 * BLOCK), f"block {blocks} is wrong"
        blocks += 1
    print("whole" if blocks > 100 else blocks)
    sender.join()


def repeat(work):
    """Call `work` again and again, until it returns b"last"."""

    def loop():
        try:
            while work() != b"last":
                pass
            finished.append(work)
        except OSError as error:
            print(repr(error), flush=True)

    (thread := threading.Thread(target=loop, daemon=True)).start()
    return thread


def word():
    return b"last" if os.path.exists("stop") else b"more"


finished = []
datagrams = socket.socket(type=socket.SOCK_DGRAM)
if sys.argv[1] == "serve":
    listener = socket.create_server(("", PORT))
    datagrams.bind(("", PORT))
    print("serving", flush=True)
    stream = listener.accept()[0]

    def greet():
        with listener.accept()[0] as caller:
            caller.sendall(caller.recv(9) * 2)

    repeat(greet)
    repeat(lambda: datagrams.sendto(*datagrams.recvfrom(9)))
    exchange(stream)
else:
    stream = socket.create_connection((sys.argv[1], PORT))
    datagrams.connect((sys.argv[1], PORT))
    datagrams.settimeout(0.2)

    def call():
        time.sleep(0.002)
        with socket.create_connection(stream.getpeername()) as callee:
            callee.sendall(said := word())
            if callee.recv(9) != said * 2:
                raise OSError("a fresh connection lost its answer")
        return said

    def ping():
        time.sleep(0.02)
        datagrams.send(word())
        with suppress(TimeoutError):
            return datagrams.recv(9)

    exchange(stream, repeat(call), repeat(ping))
    print("answered" if len(finished) == 2 else finished)
