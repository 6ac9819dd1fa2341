"""Lets this machine's own browser reach the dashboard, which listens on the loopback of the balancer's host."""

import os
import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sojourn.config.schema import HTTP_PORT
from sojourn.errors import ErrorKind, SojournError
from sojourn_testbed.base import linux
from sojourn_testbed.base.layout import BALANCER_HOST, Layout

_LOOPBACK = "127.0.0.1"


@contextmanager
def proxy_dashboard(layout: Layout, port: int = 0) -> Iterator[int]:
    """Forward a port on this machine's loopback to the dashboard, and yield that port. With 0, the kernel picks it."""
    layout.require(BALANCER_HOST)
    if layout.has_guests:
        raise SojournError("The dashboard cannot be reached from outside a QEMU guest.", ErrorKind.USAGE)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with suppress(OSError, SojournError), _connect(layout) as remote:
                (back := threading.Thread(target=_copy, args=(remote, self.request), daemon=True)).start()
                _copy(self.request, remote)
                back.join()

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = allow_reuse_address = True
        request_queue_size = 128

    try:
        server = Server((_LOOPBACK, port), Relay)
    except OSError as error:
        raise SojournError(f"Cannot listen on port {port}: {error.strerror}. Choose another with --port.") from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def _connect(layout: Layout) -> socket.socket:
    """Connect to the dashboard. The calling thread stays in the network namespace of the balancer's host."""
    namespace = os.open(f"/proc/{layout.init_pid(BALANCER_HOST)}/ns/net", os.O_RDONLY)
    try:
        linux.setns(namespace)
    finally:
        os.close(namespace)
    return socket.create_connection((_LOOPBACK, HTTP_PORT))


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
