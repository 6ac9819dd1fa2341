"""A file that is deleted while it is open takes its room once, however often the task moves."""

import os
import tempfile

from case import disturbed, expect

SIZE = 24 << 20
with tempfile.TemporaryFile(buffering=0) as file:
    file.write(b"x" * SIZE)
    disturbed()
    expect(os.pread(file.fileno(), SIZE, 0) == b"x" * SIZE, True)
    status = os.statvfs("/tmp")
    expect((status.f_blocks - status.f_bfree) * status.f_frsize < 2 * SIZE, True)
