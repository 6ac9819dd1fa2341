"""CRIU knows no socket of this family. This one is never bound or connected."""

import socket

from case import disturbed, expect

handle = socket.socket(socket.AF_VSOCK)
disturbed()
expect(handle.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN), socket.AF_VSOCK)
