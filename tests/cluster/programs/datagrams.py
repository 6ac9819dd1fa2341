"""`datagrams.py listen FILE` notes each new text that arrives on UDP port 9200.

`datagrams.py send TEXT ADDRESS [SOURCE]` keeps sending the text there. `datagrams.py tunnel ADDRESS` keeps sending a
VXLAN packet to a host's probe tunnel.
"""

import os
import socket
import sys
import time
from contextlib import suppress

PORT = 9200
TUNNEL_PACKET = b"\x08\0\0\0\xdf\xff\xff\0" + b"\xff" * 6 + b"\x02" * 60
handle = socket.socket(type=socket.SOCK_DGRAM)


def listen(file):
    handle.bind(("", PORT))
    seen = set()
    with open(file, "ab", buffering=0) as notes:
        while True:
            if (text := handle.recv(100)) not in seen:
                seen.add(text)
                notes.write(text + b"\n")


def repeat(packet, target):
    os.write(1, b"sending\n")  # Two senders share an output, and an unbuffered print makes two writes.
    while True:
        with suppress(OSError):
            handle.sendto(packet, target)
        time.sleep(0.002)


def send(text, address, source=""):
    handle.bind((source, 0))
    repeat(text.encode(), (address, PORT))


def tunnel(address):
    repeat(TUNNEL_PACKET, (address, 4789))


{"listen": listen, "send": send, "tunnel": tunnel}[sys.argv[1]](*sys.argv[2:])
