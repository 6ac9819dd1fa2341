"""An AIO context with no request under way keeps its unread events, and takes new requests."""

import ctypes
import os
import select
import struct

from case import checked, disturbed, expect, libc

SETUP, GET_EVENTS, SUBMIT, POLL = 206, 208, 209, 5
context, writable = ctypes.c_ulong(), os.eventfd(0)
checked(libc.syscall(SETUP, 300, ctypes.byref(context)))


def submit(*tags):
    for tag in tags:
        request = ctypes.create_string_buffer(struct.pack("Q8xH2xIQ32x", tag, POLL, writable, select.POLLOUT))
        expect(libc.syscall(SUBMIT, context, 1, ctypes.byref(ctypes.pointer(request))), 1)


def take(most):
    events = ctypes.create_string_buffer(32 * most)
    count = checked(libc.syscall(GET_EVENTS, context, 0, most, events, bytes(16)))
    return [tag for (tag,) in struct.iter_unpack("Q24x", events.raw[: 32 * count])]


for _ in range(ctypes.c_uint.from_address(context.value + 4).value - 2):  # the unread events span the ring's end
    submit(0)
    take(1)
submit(1, 2, 3)
expect(take(1), [1])
head_and_tail, descriptors = ctypes.string_at(context.value + 8, 8), os.listdir("/proc/self/fd")

disturbed()

expect((ctypes.string_at(context.value + 8, 8), os.listdir("/proc/self/fd")), (head_and_tail, descriptors))
submit(4)
expect(take(8), [2, 3, 4])
