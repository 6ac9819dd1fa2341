"""An open file on a shared folder has lost the name that it was opened by, and has another."""

import os

from case import disturbed, expect

fd = os.open("first", os.O_WRONLY | os.O_CREAT)
os.link("first", "second")
os.unlink("first")

disturbed()

os.write(fd, b"four")
expect((os.stat("second").st_size, os.stat("second").st_nlink), (4, 1))
