"""`calls.py serve` echoes lines on port 8888. `calls.py HOST...` connects to each, and repeats its input over all."""

import socket
import socketserver
import sys


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            self.wfile.write(line)


if sys.argv[1] == "serve":
    server = socketserver.ThreadingTCPServer(("", 8888), Echo)
    print("serving", flush=True)
    server.serve_forever()
streams = [socket.create_connection((host, 8888), 60).makefile("rw") for host in sys.argv[1:]]
for line in sys.stdin:
    for stream in streams:
        print(line, end="", file=stream, flush=True)
        assert stream.readline() == line
    print(line, end="", flush=True)
