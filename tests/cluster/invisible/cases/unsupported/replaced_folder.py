"""A deleted file is still open, and a file has taken the name of its folder."""

import os

from case import disturbed, expect

os.mkdir("/tmp/work")
fd = os.open("/tmp/work/scratch", os.O_RDWR | os.O_CREAT)
os.write(fd, b"kept")
os.unlink("/tmp/work/scratch")
os.rmdir("/tmp/work")
os.close(os.open("/tmp/work", os.O_CREAT))

disturbed()

expect(os.pread(fd, 9, 0), b"kept")
