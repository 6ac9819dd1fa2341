"""A kernel AIO request waits for a pipe, behind the unread event of one that has completed."""

import ctypes
import os
import select
import struct

from case import checked, disturbed, expect, libc

SETUP, GET_EVENTS, SUBMIT, POLL = 206, 208, 209, 5
context, (reader, writer) = ctypes.c_ulong(), os.pipe()
checked(libc.syscall(SETUP, 8, ctypes.byref(context)))
for tag, fd, wanted in ((1, writer, select.POLLOUT), (2, reader, select.POLLIN)):
    request = ctypes.create_string_buffer(struct.pack("Q8xH2xIQ32x", tag, POLL, fd, wanted))
    expect(libc.syscall(SUBMIT, context, 1, ctypes.byref(ctypes.pointer(request))), 1)

disturbed()

os.write(writer, b"x")
events = ctypes.create_string_buffer(32 * 8)
expect(libc.syscall(GET_EVENTS, context, 2, 8, events, struct.pack("qq", 30, 0)), 2)
expect(struct.unpack_from("Q24xQ", events), (1, 2))
