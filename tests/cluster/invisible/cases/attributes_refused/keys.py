"""It keeps a key in its session's keyring."""

import ctypes

from case import checked, disturbed, expect, libc

ADD_KEY, KEYCTL, READ, OF_SESSION = 248, 250, 11, -3

key, place = checked(libc.syscall(ADD_KEY, b"user", b"mine", b"secret", 6, OF_SESSION)), ctypes.create_string_buffer(9)
disturbed()
expect((libc.syscall(KEYCTL, READ, key, place, 9), place.value), (6, b"secret"))
