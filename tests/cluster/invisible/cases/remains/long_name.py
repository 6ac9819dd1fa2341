"""A deleted file may have had a name of the greatest length."""

import os

from case import disturbed, expect

path = "/tmp/" + "n" * 255
fd = os.open(path, os.O_RDWR | os.O_CREAT)
os.write(fd, b"kept")
os.unlink(path)

disturbed()

expect((os.pread(fd, 9, 0), os.fstat(fd).st_nlink), (b"kept", 0))
